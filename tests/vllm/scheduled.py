"""vLLM's real scheduler and cache manager, driven as its engine does, over fake workers."""

import copy
import functools
import itertools
import multiprocessing
import pickle
import random
import tempfile
import time
import zlib
from collections import deque
from itertools import count, islice
from types import SimpleNamespace

import cpu_torchvision  # noqa: F401
import numpy as np
import pytest
import torch
import transformers
from fake_model import WILD, FakeWorker, Work, serve
from start_up import start_up
from vllm import SamplingParams
from vllm.config import KVEventsConfig, KVTransferConfig, LoRAConfig, SpeculativeConfig
from vllm.distributed.kv_transfer.kv_connector.utils import KVOutputAggregator
from vllm.engine.arg_utils import EngineArgs
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
from vllm.utils.hashing import get_hash_fn_by_name
from vllm.v1.core import kv_cache_utils
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.core.single_type_kv_cache_manager import (
    FullAttentionManager,
    MambaManager,
    SlidingWindowManager,
)
from vllm.v1.engine.core import EngineCore
from vllm.v1.kv_cache_interface import AttentionSpec, MambaSpec
from vllm.v1.outputs import DraftTokenIds, ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus
from vllm.v1.structured_output import StructuredOutputManager

from hiradix._planner.invariants import check_planner
from hiradix.integrations.vllm._route import ENGINE_METHOD

BLOCK, WINDOW, HEADS, HEAD_SIZE = 16, 64, 4, 64
HYBRID = (WINDOW, WINDOW, None) * 2
BLOCK_BYTES = 2 * BLOCK * HEADS * 2 * HEAD_SIZE * 2
"""Of a group of `HYBRID`, which has two SWA groups and a FULL one, of two layers each."""


def transfer_config(role="kv_both", policy="recompute", **options):
    return KVTransferConfig(
        kv_connector="HiradixConnector",
        kv_connector_module_path="hiradix.integrations.vllm",
        kv_role=role,
        kv_load_failure_policy=policy,
        kv_connector_extra_config=options,
    )


@functools.cache
def model_folder():
    folder = tempfile.TemporaryDirectory()
    transformers.Gemma3TextConfig(architectures=["Gemma3ForCausalLM"]).save_pretrained(folder.name)
    return folder


@functools.cache
def _draft_folder():
    folder, vocabulary = tempfile.TemporaryDirectory(), transformers.Gemma3TextConfig().vocab_size
    draft = transformers.LlamaConfig(architectures=["LlamaForCausalLM"], vocab_size=vocabulary)
    draft.save_pretrained(folder.name)
    return folder


@functools.cache
def _engine_config(chunk):
    return EngineArgs(
        model=model_folder().name,
        skip_tokenizer_init=True,
        enforce_eager=True,
        block_size=BLOCK,
        max_model_len=2048,
        max_num_batched_tokens=chunk,
        max_num_seqs=8,
        kv_transfer_config=transfer_config(host_memory="32MiB"),
    ).create_engine_config()


def layer(window, spec=AttentionSpec, **changes):
    shape = {"num_kv_heads": HEADS, "head_size": HEAD_SIZE, "dtype": torch.bfloat16}
    spec = spec(**{"block_size": BLOCK, **shape, **changes})
    if window is None:
        return FullAttentionManager.layer_config(spec)
    return SlidingWindowManager.layer_config(spec, sliding_window=window)


def recurrent(drafts=0, block_size=BLOCK, checkpoints=False, padded=BLOCK_BYTES // 2, **rule):
    """A Mamba layer, whose block vLLM pads to that of a `layer`. With `checkpoints` its kernel
    also writes a state in the middle of a prefill."""
    shapes, dtypes = ((3 + drafts, 128), (HEADS, 16, 48)), (torch.bfloat16, torch.float32)
    return MambaManager.layer_config(
        MambaSpec(block_size, shapes, dtypes, page_size_padded=padded),
        enable_prefix_caching=True,
        num_speculative_blocks=drafts,
        num_prefill_checkpoint_blocks=int(checkpoints),
        prefill_checkpoint_alignment=1 if checkpoints else None,
        **rule,
    )


def configure(*layers, **options):
    """vLLM's two configurations, for a model on one rank."""
    config, (cache,), _ = configure_stages(*layers, **options)
    return config, cache


def configure_stages(
    layers=HYBRID,
    *,
    blocks=160,
    layout="LBNHC",
    chunk=128,
    drafts=0,
    lookahead=0,
    stages=None,
    ranks=1,
    extensible=None,
    shards=1,
    overlap=False,
    scheduling=None,
    caching=None,
    events=False,
    loras=None,
    **options,
):
    """vLLM's configuration, that of each worker's cache, and that of the scheduler's.

    `layers` has a window or a whole `layer` for each, and `stages` says how many each stage has.
    With a `lookahead` the drafts are EAGLE's, and the last layer is the draft's. `scheduling` and
    `caching` have fields of vLLM's `SchedulerConfig` and `CacheConfig`, and `loras` those of its
    `LoRAConfig`, with which the workers load adapters.
    """
    config, stages = copy.deepcopy(_engine_config(chunk)), stages or [len(layers)]
    if drafts:  # Set afterwards, like `overlap`, as vLLM's CPU platform would refuse it.
        eagle = {"method": "eagle", "model": _draft_folder().name}
        config.speculative_config = SpeculativeConfig(
            **eagle if lookahead else {"method": "ngram", "prompt_lookup_max": 2},
            num_speculative_tokens=drafts,
            target_model_config=config.model_config,
            target_parallel_config=config.parallel_config,
        )
    # vLLM decides that. Only a draft of several modules is beyond the rig's configurations.
    config.num_hash_lookahead_tokens = config._resolve_num_hash_lookahead_tokens() * max(
        lookahead, 1
    )
    config.parallel_config.pipeline_parallel_size = len(stages)
    config.parallel_config.tensor_parallel_size = ranks
    config.parallel_config.world_size = ranks * len(stages)
    config.parallel_config.decode_context_parallel_size = shards
    if loras is not None:
        config.lora_config = LoRAConfig(**loras)
    if events:
        config.kv_events_config = KVEventsConfig(enable_kv_cache_events=True, publisher="null")
    config.kv_transfer_config = transfer_config(**{"host_memory": "32MiB", **options})
    config.scheduler_config.async_scheduling = overlap
    for part, fields in ((config.scheduler_config, scheduling), (config.cache_config, caching)):
        for name, value in (fields or {}).items():
            assert hasattr(part, name)
            setattr(part, name, value)
    config.cache_config.block_size = max(
        getattr(item, "spec", layer(None).spec).block_size for item in layers
    )
    names = [f"model.layers.{i}.attn" for i in range(len(layers))]
    if lookahead:
        names[-1] = "draft.layers.0.attn"
    items = (layer(item) if isinstance(item, int | None) else item for item in layers)
    named = zip(names, items, strict=True)
    by_stage = [dict(islice(named, count)) for count in stages]
    by_worker = [stage for stage in by_stage for _ in range(ranks)]
    return config, *start_up(config, by_worker, blocks, layout, extensible)


class Turn:
    """A request, and the answer that the model is going to give."""

    def __init__(self, request, script, media, loads_adapter):
        self.request, self.script, self.media = request, script, media
        self.loaded = request.lora_request if loads_adapter else None
        self.prefill, self.draw = request.prefill_stats, random.Random(0)
        self.salt, self.weights = request.cache_salt, None
        """`weights` are set once the model has others than those that this request began with."""
        self.resume(0)

    def tokens(self, count):
        """Steps in flight may run past the end of the answer."""
        return self.script[:count] + [0] * (count - len(self.script))

    def resume(self, position):
        self.position = self.final = position

    def advance(self, known, drafts, tables, lookahead):
        """Feed `known` tokens and `drafts`, of which a changing number are right."""
        start, redo, right = self.position, self.final, self.draw.randint(0, drafts)
        self.position += known + right
        tokens = self.tokens(self.position) + [5] * (drafts - right)
        seen = self.tokens(max(self.position + 1, self.request.num_tokens))
        self.final = max(redo, min(self.position, len(seen) - lookahead))
        content, id_ = self._content(tokens), self.request.request_id
        later = self._content(seen), redo, id_, drafts, right, self.weights, self.loaded
        return Work(tokens, content, start, tables, *later)

    def _content(self, tokens):
        content, lora = np.array(tokens, np.uint64) + np.uint64(1), self.request.lora_request
        space = (self.salt, lora and not self.loaded and (lora.lora_name, lora.lora_path))
        for position, identity in ((0, space), *self.media.items()):
            content[position : position + 1] += np.uint64(zlib.crc32(repr(identity).encode()))
        return content


class Remote:
    def __init__(self, *arguments):
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=serve, args=(theirs, *arguments), daemon=True)
        self.process.start()
        theirs.close()

    def __getattr__(self, method):
        def call(*positional, **named):
            self.pipe.send((method, positional, named))
            assert self.pipe.poll(300)
            return self.pipe.recv()

        return call

    def stop(self):
        self.pipe.send(None)
        self.process.join(60)


class Engine:
    def __init__(self, *layers, ranks=1, remote=False, delay=2, kernel_block=None, **options):
        """Each stage has `ranks`."""
        config, caches, cache = configure_stages(*layers, ranks=ranks, **options)
        size, hashed = kv_cache_utils.resolve_kv_cache_block_sizes(cache, config)
        self._folder = tempfile.TemporaryDirectory()
        make = (
            functools.partial(Remote, f"file://{self._folder.name}/store") if remote else FakeWorker
        )
        self.workers = [
            make(*copy.deepcopy((config, own)), rank, kernel_block)
            for rank, own in enumerate(caches)
        ]
        self.set_copies(delay=delay)
        kind = AsyncScheduler if config.scheduler_config.async_scheduling else Scheduler
        self.scheduler = kind(
            config, cache, StructuredOutputManager(config), size, hashed, collect_stats=True
        )
        handshakes = {divmod(rank, ranks): w.handshake() for rank, w in enumerate(self.workers)}
        self.scheduler.connector.set_xfer_handshake_metadata_pp_aware(handshakes)
        self.manager, self.connector = self.scheduler.kv_cache_manager, self.scheduler.connector
        self.frontend = self.connector.frontend
        self.planner, self.stats = self.frontend.planner, self.frontend.planner.stats
        self.turns, self.preemptions = {}, 0
        self._depth, self._drafts = config.max_concurrent_batches, options.get("drafts", 0)
        self._aggregator, self._queue, self._ids = KVOutputAggregator(len(caches)), deque(), count()
        self._lookahead, self.outputs = config.num_hash_lookahead_tokens, []
        sha256 = get_hash_fn_by_name("sha256")
        kv_cache_utils.init_none_hash(sha256)
        self._hasher = kv_cache_utils.get_request_block_hasher(hashed, sha256, self._lookahead)

    def set_copies(self, **settings):
        for worker in self.workers:
            worker.set_copies(**settings)

    def add(self, prompt, answer=(7,), *, media=None, sampling=None, **options):
        """`media` maps positions to identities. Their encoder is taken to have run."""
        features = [
            MultiModalFeatureSpec(None, "image", identity, PlaceholderRange(position, 8))
            for position, identity in (media or {}).items()
        ]
        sampling = SamplingParams(max_tokens=len(answer), ignore_eos=True, **sampling or {})
        request = NoEncoder(
            str(next(self._ids)),
            list(prompt),
            sampling,
            None,
            mm_features=features,
            block_hasher=self._hasher,
            **options,
        )
        turn = Turn(request, [*prompt, *answer], media or {}, self.scheduler.lora_config)
        self.turns[request.request_id] = turn
        self.scheduler.add_request(request)
        return turn

    def abort(self, turn):
        self.scheduler.finish_requests(turn.request.request_id, RequestStatus.FINISHED_ABORTED)

    def call_workers(self, method):
        """As `LLM.collective_rpc` does."""
        executor = SimpleNamespace(
            collective_rpc=lambda *_: [getattr(worker, method)() for worker in self.workers]
        )
        return EngineCore.collective_rpc(self._core(executor), method)

    def add_lora(self, lora_request):
        def load(request):
            return [worker.loras.add_adapter(request) for worker in self.workers if worker.loras]

        EngineCore.add_lora(self._core(SimpleNamespace(add_lora=load)), lora_request)

    def remove_lora(self, id_):
        def remove(id_):
            return [worker.loras.remove_adapter(id_) for worker in self.workers]

        EngineCore.remove_lora(self._core(SimpleNamespace(remove_lora=remove)), id_)

    def delete_tenant(self, salt):
        """As the route does. Returns a future of the cause of failure, or of None."""
        return getattr(EngineCore, ENGINE_METHOD)(self._core(None), salt)

    def update_weights(self):
        """Requests that have KV go on with the old weights, so that a hit on any of it shows."""
        for turn in self.turns.values():
            if turn.request.num_computed_tokens and turn.weights is None:
                turn.weights = [worker.version() for worker in self.workers]
        self.call_workers("update_weights")

    def step(self):
        for turn in self.turns.values():
            if not turn.request.num_computed_tokens and turn.request.cache_salt == turn.salt:
                turn.weights = None  # It starts again, with the hits of any other request.
        scheduled = self.scheduler.schedule()
        self.preemptions += len(scheduled.preempted_req_ids)
        for new in scheduled.scheduled_new_reqs:
            self.turns[new.req_id].resume(new.num_computed_tokens)
        work, sampled = [], []
        for id_, tokens in scheduled.num_scheduled_tokens.items():
            turn, drafts = self.turns[id_], len(scheduled.scheduled_spec_decode_tokens.get(id_, ()))
            tables = self.manager.get_block_ids(id_)
            work.append(turn.advance(tokens - drafts, drafts, tables, self._lookahead))
            answered = turn.tokens(turn.position + 1)[work[-1].start + tokens - drafts :]
            sampled.append([] if turn.request.is_prefill_chunk else answered)
        sent = pickle.loads(pickle.dumps(scheduled))
        outputs = [
            ModelRunnerOutput(
                list(scheduled.num_scheduled_tokens),
                sampled,
                kv_connector_output=pickle.loads(pickle.dumps(worker.execute(sent, work))),
            )
            for worker in self.workers
        ]
        self._queue.append((scheduled, self._aggregator.aggregate(outputs)))
        if len(self._queue) == self._depth:
            self._update()

    def run(self, until=None):
        for _ in range(5000):
            if until() if until else not (self.scheduler.has_requests() or self._queue):
                return
            self.step() if self.scheduler.has_requests() else self._update()
        raise TimeoutError("the engine is stuck")

    def pause(self):
        """Take the outputs of the steps in flight."""
        while self._queue:
            self._update()

    def serve(self, *positional, **named):
        """Run a request, and return the tokens that it got from vLLM's cache and from the host."""
        turn = self.add(*positional, **named)
        self.run()
        assert list(turn.request.all_token_ids) == turn.script
        self.assert_idle()
        return turn.prefill.num_local_cached_tokens, turn.prefill.num_external_cached_tokens

    def empty_device(self):
        """As other traffic would. A reset would also tell hiradix that the weights may be new."""
        assert self.manager.block_pool.reset_prefix_cache()

    def host_hit(self, *positional, reset=True, **named):
        """Serve a request that only the host can help."""
        if reset:
            assert self.scheduler.reset_prefix_cache()
        else:
            self.empty_device()
        local, host = self.serve(*positional, **named)
        assert local == 0
        return host

    def assert_idle(self):
        pool = self.manager.block_pool
        assert pool.get_num_free_blocks() == pool.num_gpu_blocks - 1
        assert not (
            self.planner.holds.taken or self.planner.copies.in_flight or self.frontend.requests
        )
        check_planner(self.planner)

    def _core(self, executor):
        config = self.scheduler.vllm_config
        return SimpleNamespace(
            scheduler=self.scheduler, vllm_config=config, model_executor=executor
        )

    def _update(self):
        self.outputs += self.scheduler.update_from_output(*self._queue.popleft()).values()
        if self._drafts and self._depth == 1:  # Only their number matters.
            ids = [request.request_id for request in self.scheduler.running]
            drafts = DraftTokenIds(ids, [[0] * self._drafts for _ in ids])
            self.scheduler.update_draft_token_ids(drafts)


DEPLOYMENTS = {
    "one rank": ((), {}),
    "a pipeline of two ranks, with overlap": ((), {"stages": [2, 4], "ranks": 2, "overlap": True}),
    "recurrent state": (((recurrent(), None) * 2,), {}),
}
deployments = pytest.mark.parametrize(("layers", "options"), DEPLOYMENTS.values(), ids=DEPLOYMENTS)


class StoringEngine(Engine):
    def __init__(self, folder, *layers, storage=None, **options):
        patient = {"url": str(folder), "prefetch_threshold": 32, "prefetch_timeout_base": 60}
        super().__init__(*layers, storage=patient | (storage or {}), **options)

    def step(self):
        super().step()
        frontend = self.frontend
        hashing = any(map(frontend.holds_back, frontend.requests.values()))
        if self.planner.storage.pending or frontend._deletions or hashing:
            time.sleep(0.002)  # Or the rig's limit on steps would come before a thread's answer.


class NoEncoder(Request):
    has_encoder_inputs = False


def traffic(engine, seed, steps, update_every=None, before_step=None):
    """Conversations that branch, are cut short, and outgrow both tiers.

    After each `update_every` steps, the weights change or may have, with or without a reset.
    Updates empty the tiers, so they end after `steps`, and the traffic goes on until it has
    outgrown them.
    """
    draw, history, turns = random.Random(seed), [[]], []
    # Updates are not drawn: the disk's timing shifts the draws, so a run might get none.
    calls = [engine.update_weights, lambda: engine.call_workers("version")]
    updates = itertools.cycle(itertools.product([False, True], calls))

    def text(low, high):
        return [
            WILD if draw.random() < 0.0005 else draw.randrange(10, 1000)
            for _ in range(draw.randint(low, high))
        ]

    def outgrown():
        return engine.stats.restores > 5 and engine.stats.host_evicted_pages

    for step in range(5 * steps):
        if step >= steps and outgrown():
            break
        live = [turn for turn in turns if not turn.request.is_finished()]
        if len(live) < 6 and draw.random() < 0.3:
            past = draw.choice(history[-16:])
            past = past[: len(past) - draw.choice([0, 0, 20, 150])] if len(past) < 450 else []
            turns.append(
                engine.add(past + text(2, 120), text(1, 50), cache_salt=draw.choice("aaab"))
            )
            history.append(turns[-1].script)
        if live and draw.random() < 0.02:
            engine.abort(draw.choice(live))
        if draw.random() < 0.1:
            failing = draw.choice([None] * 20 + ["backup", "restore"])
            draw.choice(engine.workers).set_copies(delay=draw.randrange(6), failing=failing)
        if update_every and 0 < step < steps and not step % update_every:
            resets, update = next(updates)
            update()
            if resets:
                engine.scheduler.reset_prefix_cache()
        if before_step and step < steps:
            before_step(step)
        engine.step()
        check_planner(engine.planner)
    engine.run()
    engine.assert_idle()
    ended = [t for t in turns if t.request.status != RequestStatus.FINISHED_ABORTED]
    assert all(list(turn.request.all_token_ids) == turn.script for turn in ended)
    assert outgrown()
