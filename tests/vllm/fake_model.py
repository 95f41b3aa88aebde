"""A worker whose model writes KV that depends on the whole prefix, and checks all that it reads.

The tensors, the connector and the calls around a forward are vLLM's own.
"""

import functools
import zlib
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch
from fake_lora import FakeLoras
from fake_state import FakeStates
from releases import runner_hooks
from start_up import allocate_kv_cache
from vllm.config import set_current_vllm_config
from vllm.distributed import parallel_state
from vllm.distributed.kv_transfer import kv_transfer_state
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1 import KVConnectorRole
from vllm.v1.core.single_type_kv_cache_manager import MambaManager
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.worker.worker_base import WorkerWrapperBase

from hiradix._base.plans.copies import CopyResult
from hiradix._transfer import executor
from hiradix._transfer.torch_copy_engine import CpuCopyEngine

ROWS = 2039
WILD = 999_999_999
"""This token's KV is random bits, which do not pack, on one of the ranks."""


class Work(NamedTuple):
    """A forward computes `tokens[start:]`. `content` also stands for salt, adapter and media.

    A draft sees `known`, which is the content with the next sampled token and no rejected one. It
    writes from `redo`, as its last rows of the step before may have rested on guesses.
    """

    tokens: list[int]
    content: np.ndarray
    start: int
    tables: tuple[list[int], ...]
    known: np.ndarray
    redo: int
    request: str
    drafts: int
    accepted_drafts: int
    weights: list[int] | None
    """By rank, if they are not the model's present ones."""
    lora: object = None
    """The request for an adapter that the worker loads, and that `content` does not stand for."""


class LateCopies:
    """Copies read and write memory only `delay` steps after they start, as a slow link would."""

    name = "late"

    def __init__(self, memory):
        self.engine, self.queues = CpuCopyEngine(memory), {"backup": [], "restore": []}
        self.delay, self.failing, self.pages = 0, None, {"backup": 0, "restore": 0}

    def submit(self, plan, after, streams):
        self.pages[plan.direction] += sum(len(transfer.handles) for transfer in plan.transfers)
        self.queues[plan.direction].append(job := LateJob(self, plan))
        return job

    def drain(self):
        for job in [job for queue in self.queues.values() for job in queue]:
            job.synchronize()

    def tick(self):
        for job in [job for queue in self.queues.values() for job in queue]:
            job.steps -= 1
            if job.steps < 0:
                job.synchronize()


class LateJob:
    def __init__(self, copies, plan):
        self.copies, self.plan, self.steps, self.ran = copies, plan, copies.delay, None
        self.fails = copies.failing == plan.direction

    def synchronize(self, plane=None):
        while self.ran is None:
            job = self.copies.queues[self.plan.direction].pop(0)
            job.ran = job.fails or self.copies.engine.submit(job.plan, None, ())

    wait = synchronize

    def done(self):
        return self.ran is not None

    def result(self):
        return CopyResult(self.plan.id, "the link is down") if self.fails else self.ran.result()


class FakeWorker:
    device = torch.device("cpu")

    def __init__(self, config, cache, rank, kernel_block=None):
        self.groups, self.rank = cache.kv_cache_groups, rank
        kernel_blocks = kernel_block and [kernel_block] * len(self.groups)
        self.caches = allocate_kv_cache(config, cache, kernel_blocks)
        self.blocks = cache.num_blocks
        self._words = {
            name: cache.view(torch.int32).unflatten(0, (self.blocks, -1)).numpy()
            for name, cache in self.caches.items()
        }
        config.parallel_config.rank, self.ranks = rank, config.parallel_config.world_size
        self.shards = config.parallel_config.decode_context_parallel_size
        self.lookahead = config.num_hash_lookahead_tokens
        self.drafts = config.speculative_config is not None
        self.states = FakeStates(config, cache, self._words, rank)
        self.vllm_config, self.model = config, torch.nn.Module()
        self.model.register_buffer("version", torch.tensor(0))
        self.loras = config.lora_config and FakeLoras(config.lora_config)
        self.model_runner = SimpleNamespace(lora_manager=self.loras)
        self.connector = KVConnectorFactory.create_connector(config, KVConnectorRole.WORKER, cache)
        wrapper = WorkerWrapperBase()
        wrapper.worker, wrapper.vllm_config = self, config
        wrapper.compile_or_warm_up_model()
        with (
            mock.patch.object(kv_transfer_state, "_KV_CONNECTOR_AGENT", self.connector),
            mock.patch.object(executor, "CpuCopyEngine", LateCopies),
        ):
            self.hooks = runner_hooks(config, cache, self.caches)
            self.connector.on_kv_cache_ready()
        self.executor = self.connector.worker.executor
        self.copies, self.pretends = self.executor.copy_engine, False

    def compile_or_warm_up_model(self):
        pass

    def get_model(self):
        return self.model

    def get_draft_model(self):
        return None

    def version(self):
        return int(self.model.version)

    def execute(self, scheduled, work):
        self.hooks.handle_preemptions(scheduled)
        self._prepare_blocks(scheduled)
        self.states.update(scheduled)
        if not work:
            self.copies.tick()
            return self.hooks.no_forward(scheduled).kv_connector_output
        work = self.loras.apply(work) if self.loras else work
        for item in work:
            self.states.before_forward(item)
        self.hooks.pre_forward(scheduled)
        for write in (True, False):
            for item in work:
                self._attend(item, write)
        for item in work:
            self.states.forward(item, _prefix_hashes(item.content), self._weights(item))
        self.hooks.finish_forward()
        take = self.hooks.transfer_results_taker()
        report = self.hooks.post_forward(set(), defer_finalize=self.drafts)
        output = ModelRunnerOutput([], kv_connector_output=report)
        for item in work:
            self.states.after_sampling(item)
        if self.drafts:
            self.hooks.finalize_step()
        self.copies.tick()
        if take:  # In a pipeline vLLM does not poll between steps.
            take(output)
        return output.kv_connector_output

    def set_copies(self, **settings):
        vars(self.copies).update(settings)

    def handshake(self):
        return self.connector.get_handshake_metadata()

    def pretend_to_be_identical(self):
        self.pretends = True

    def copied(self):
        return dict(self.copies.pages)

    def update_weights(self):
        self.model.version += 1

    def damage_host(self):
        self.executor.memory.host.bytes[0] ^= 1

    def _weights(self, work):
        return self.version() if work.weights is None else work.weights[self.rank]

    def _prepare_blocks(self, scheduled):
        """vLLM zeroes new blocks and copies partly shared ones before the forward."""
        for words in self._words.values():
            words[scheduled.new_block_ids_to_zero or []] = 0
        for copy in scheduled.kv_cache_block_copies or ():
            for words in self._words.values():
                words[copy.dst_block_id] = words[copy.src_block_id]

    def _attend(self, work, write):
        state, known = _prefix_hashes(work.content), _prefix_hashes(work.known)[self.lookahead :]
        is_wild, weights = np.array(work.tokens) == WILD, self._weights(work)
        guessed = np.concatenate([known, state[len(known) :] + 1])
        for group, table in zip(self.groups, work.tables, strict=True):
            if group.manager_cls is MambaManager:
                continue
            for name, spec in group.kv_cache_specs.items():
                values, start = (guessed, work.redo) if "draft" in name else (state, work.start)
                at = np.arange(start if write else _first_read(group, work.start), len(state))
                # A compressed row is written with its last token.
                ratio, shards = spec.tokens_per_state, self.shards
                at = at[(at % ratio == ratio - 1) & (at % shards == self.rank % shards)]
                blocks = np.array(table)[at // shards // group.block_size]
                assert blocks.all(), "attention needs the null block"
                cache = self._words[name]
                kernel, offset = divmod(at // shards % group.block_size // ratio, cache.shape[3])
                # Latent KV is the same on all the ranks of a stage.
                latent = spec.max_tp_shards == 1 and shards == 1 and not self.pretends
                seed = zlib.crc32(repr((name, 0 if latent else self.rank, weights)).encode())
                wild = is_wild * ROWS * (latent or self.rank == self.ranks // 2)
                rows = _rows(cache.shape[2], cache.shape[4])[(values[at] + seed) % ROWS + wild[at]]
                if write:
                    cache[blocks, kernel, :, offset] = rows
                elif not (self.loras and work.request in self.loras.mixed):
                    right = np.array_equal(cache[blocks, kernel, :, offset], rows)
                    assert right, f"{name} has wrong KV"


def _prefix_hashes(content):
    """For each token, a hash of its prefix."""
    places = np.arange(1, 2 * len(content), 2, dtype=np.uint64)
    return (np.cumsum(content * places * np.uint64(0x9E3779B97F4A7C15)) >> 20).astype(int)


def _first_read(group, position):
    rule = group.manager_config.params
    if chunk := getattr(rule, "attention_chunk_size", None):
        return position // chunk * chunk
    return max(0, position + 1 - getattr(rule, "sliding_window", position + 1))


@functools.cache
def _rows(heads, words):
    generator = torch.Generator().manual_seed(0)
    tame = torch.randn((ROWS, heads, 2 * words), generator=generator).bfloat16().view(torch.uint8)
    wild = torch.randint(256, tame.shape, generator=generator).byte()
    return torch.cat([tame, wild]).view(torch.int32).numpy()


def serve(pipe, store, config, cache, rank, kernel_block):
    """A worker in a process of its own, with vLLM's groups. It ends with its pipe."""
    parallel = config.parallel_config
    with set_current_vllm_config(config):
        parallel_state.init_distributed_environment(parallel.world_size, rank, store, rank, "gloo")
        parallel_state.initialize_model_parallel(
            parallel.tensor_parallel_size, parallel.pipeline_parallel_size
        )
    worker = FakeWorker(config, cache, rank, kernel_block)
    for method, positional, named in iter(pipe.recv, None):
        pipe.send(getattr(worker, method)(*positional, **named))
