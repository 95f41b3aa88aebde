"""vLLM's connector interface, over the scheduler's half or a worker's."""

from __future__ import annotations

import logging
import time
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from vllm import envs
from vllm.distributed import parallel_state
from vllm.distributed.kv_transfer import get_kv_transfer_group
from vllm.distributed.kv_transfer.kv_connector.v1 import base
from vllm.v1.kv_cache_layout import KVCacheLayout
from vllm.v1.metrics.cache_hit_source import CacheHitSource

from hiradix._base.plans.orders import Answer, CopyReport, StepOrders
from hiradix._base.plans.storage import StorageResult
from hiradix._base.units import format_size
from hiradix._planner.frontends.host_only.doubt import combined
from hiradix._planner.frontends.host_only.frontend import HostOnlyFrontend
from hiradix._planner.recording.file import TraceFile, for_replica
from hiradix._planner.recording.recorder import Recorder
from hiradix._runtime.host_only_worker import HostOnlyWorker
from hiradix._storage.encoding import Shard
from hiradix._storage.url import StoreUrl
from hiradix._transfer.host.memory import require_memory
from hiradix.integrations._identical import describe_room, gather_over
from hiradix.integrations._weights import require_visible_weights
from hiradix.integrations.vllm._block_map import BlockMap
from hiradix.integrations.vllm._digests import Digests
from hiradix.integrations.vllm._groups import groups_of
from hiradix.integrations.vllm._hooks import (
    announce_updates,
    before_configuration_ends,
    before_worker_call,
)
from hiradix.integrations.vllm._identical import Identical, find_identical
from hiradix.integrations.vllm._identity import identifier
from hiradix.integrations.vllm._keys import adapter_name
from hiradix.integrations.vllm._metrics import Changes, Reporter, Series
from hiradix.integrations.vllm._options import Options, parse_options
from hiradix.integrations.vllm._scheduler import Scheduler
from hiradix.integrations.vllm._setting import setting_of
from hiradix.integrations.vllm._support import require_supported
from hiradix.integrations.vllm._warm_up import begin_warm_up, end_warm_up, weights_elsewhere
from hiradix.integrations.vllm._worker import name_kv, start_worker

logger = logging.getLogger("vllm.hiradix")  # vLLM prints only the loggers under its own name.


@dataclass
class _Orders(base.KVConnectorMetadata):  # type: ignore[misc]
    batch: StepOrders


@dataclass
class _Reports(base.KVConnectorWorkerMetadata):  # type: ignore[misc]
    reports: list[CopyReport]
    stored: list[StorageResult]
    answers: list[Answer]

    def aggregate(self, other: _Reports) -> _Reports:
        return _Reports(
            self.reports + other.reports, self.stored + other.stored, self.answers + other.answers
        )


@dataclass
class _Handshake(base.KVConnectorHandshakeMetadata):  # type: ignore[misc]
    identical: Identical
    digests: dict[int, str]
    """The digests of the workers' weights, by rank."""


def _cpu_groups() -> dict[str, Any]:
    names = ("tp", "pcp", "pp", "dp") if parallel_state.model_parallel_is_initialized() else ()
    return {name: getattr(parallel_state, f"get_{name}_group")().cpu_group for name in names}


def _checked_options(config: Any, cache: Any = None) -> Options:
    require_supported(config, cache)
    return parse_options(
        config.kv_transfer_config.kv_connector_extra_config,
        config.device_config.device_type,
        config.parallel_config.pipeline_parallel_size,
    )


def _check_early(config: Any) -> None:
    # A program may still add the options. The connector's constructor checks them in any case.
    if "host_memory" in config.kv_transfer_config.kv_connector_extra_config:
        _checked_options(config)
    layout, cache = envs.VLLM_KV_CACHE_LAYOUT, config.cache_config
    if layout and cache.enable_extensible_kv_cache and not _is_block_compact(layout):
        logger.warning(
            "hiradix: the extensible KV cache is off, as vLLM has none for a connector with the "
            "layout %s",
            layout,
        )
        cache.enable_extensible_kv_cache = False


def _is_block_compact(layout: str) -> bool:
    """An unknown name passes: vLLM's older names are all compact, and it refuses a wrong one."""
    known = KVCacheLayout.__members__
    return layout not in known or bool(known[layout].is_block_compact)


before_configuration_ends(_check_early)
before_worker_call(
    "compile_or_warm_up_model",
    lambda worker: begin_warm_up(worker, _checked_options(worker.vllm_config).host_memory),
)
# An idle data-parallel engine runs only dummy batches, for which vLLM calls no connector.
before_worker_call("execute_dummy_batch", lambda _: get_kv_transfer_group().answer_peers())


class HiradixConnector(base.KVConnectorBase_V1, base.SupportsHMA):  # type: ignore[misc]
    """vLLM makes one connector for its scheduler and one for each worker."""

    _scheduler: Scheduler
    _frontend: HostOnlyFrontend
    _reporter: Reporter | None = None
    _recorder: Recorder | None = None
    _worker: HostOnlyWorker | None = None

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        self._options = _checked_options(vllm_config, kv_cache_config)
        self._use(Identical())

    def _use(self, identical: Identical) -> None:
        config, self._identical = self._vllm_config, identical
        groups = groups_of(config, self._kv_cache_config, identical.layers)
        longest = config.model_config.max_model_len
        self._block_map = BlockMap(groups, longest, self._options.verify, identical.sharers)

    @classmethod
    def supports_sleep_mode(cls, kv_transfer_config: Any) -> bool:
        return False

    @classmethod
    def only_restores_canonical_kv(cls, kv_transfer_config: Any) -> bool:
        return True

    @property
    def requires_kv_delivery(self) -> bool:
        return False

    @property
    def supports_transfer_polling(self) -> bool:
        return True

    @property
    def supports_divergent_local_hybrid_hits(self) -> bool:
        return True

    # In the scheduler.

    def bind_kv_cache_manager(self, kv_cache_manager: Any) -> None:
        super().bind_kv_cache_manager(kv_cache_manager)
        reset, zeroes = (
            kv_cache_manager.reset_prefix_cache,
            self._kv_cache_config.needs_kv_cache_zeroing,
        )
        # vLLM tells a connector of a reset only if its caller asks for that. It also keeps its
        # whole cache if any block is in use, so a reset right after the last request would fail,
        # or not, with the speed of a backup.
        kv_cache_manager.reset_prefix_cache = lambda: self._frontend.reset(
            reset, zeroes_blocks=zeroes
        )
        announce_updates()

    def set_xfer_handshake_metadata_pp_aware(self, metadata: dict[Any, _Handshake]) -> None:
        """vLLM calls this before any request. The scheduler has the first stage's layers."""
        self._use(metadata[0, 0].identical)
        digests = {rank: ours for sent in metadata.values() for rank, ours in sent.digests.items()}
        self._start_scheduler(digests)
        logger.info("hiradix: %s", describe_room(self._frontend.planner))

    def doubt_weights(self, encoded_media: Iterable[str]) -> None:
        self._frontend.doubt_weights(encoded_media)

    def load_adapter(self, lora_request: Any) -> None:
        self._frontend.load_adapter(adapter_name(lora_request))

    def _start_scheduler(self, digests: dict[int, str]) -> None:
        config, manager = self._vllm_config, self._kv_cache_manager
        drafts = config.num_speculative_tokens + config.num_lookahead_tokens
        self._scheduler = Scheduler(self._block_map, self._options, manager, digests, drafts)
        self._frontend = self._scheduler.frontend
        self._reporter = Reporter(self._frontend)
        if (path := self._options.record) is not None:
            trace = TraceFile(for_replica(path, config.parallel_config.data_parallel_index))
            setting = setting_of(config, self._kv_cache_config, self._block_map, self._options)
            size = self._block_map.layout.page_size
            self._recorder = Recorder(trace, size, setting)
            self._frontend.planner.record_to(self._recorder)
        # A load can supply the windows that vLLM's own hit lacks. vLLM's own method finds such hits
        # only for Mamba, and then takes all FULL blocks, which may leave nothing to load.
        manager.get_computed_blocks_for_connector = self._scheduler.local_hit

    def on_new_request(self, request: Any) -> None:
        self._scheduler.arrive(request)

    def get_external_cache_hit_sources(self, request: Any, num_external_tokens: int) -> Any:
        fetched = num_external_tokens and self._scheduler.fetched(request, num_external_tokens)
        remote = self._options.storage and StoreUrl(self._options.storage.where.url).scheme
        store = CacheHitSource.EXTERNAL_UNSPECIFIED if remote else CacheHitSource.DISK
        sources = {CacheHitSource.HOST: num_external_tokens - fetched, store: fetched}
        return {source: tokens for source, tokens in sources.items() if tokens}

    def may_load_async(self, request: Any) -> bool:
        return self._scheduler.host_hit(request, 0) != 0

    def get_num_new_matched_tokens(
        self, request: Any, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        tokens = self._scheduler.match(request, num_computed_tokens)
        return tokens, bool(tokens)

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        self._scheduler.admit(request, num_external_tokens)

    def build_connector_meta(self, scheduler_output: Any) -> _Orders:
        return _Orders(self._scheduler.step(scheduler_output))

    def update_connector_output(self, connector_output: Any) -> None:
        if (theirs := connector_output.kv_connector_worker_meta) is not None:
            self._scheduler.retire(theirs.reports, theirs.stored)
            self._frontend.take_answers(theirs.answers)

    def request_finished_all_groups(self, request: Any, block_ids: Any) -> tuple[bool, None]:
        self._scheduler.finish(request)
        return False, None

    def has_pending_push_work(self) -> bool:
        return self._frontend.busy

    def has_pending_block_frees(self) -> bool:
        return self._scheduler.device.retains_free_blocks()

    def reset_cache(self) -> bool:
        self._frontend.flush()
        self._frontend.doubt_weights()
        return True

    def take_events(self) -> list[Any]:
        return self._scheduler.events.take() if self._scheduler.events else []

    def get_kv_connector_stats(self) -> Changes | None:
        return self._reporter.changes() if self._reporter else None

    # In the API server.

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, Any] | None = None) -> Changes:
        return Changes(data or {})

    @classmethod
    def build_prom_metrics(cls, *args: Any, **kwargs: Any) -> Series:
        return Series(*args, **kwargs)

    # In a worker.

    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        self._caches = kv_caches

    def on_kv_cache_ready(self) -> None:
        """vLLM always calls this after the warm-up, so its worker and model are known by now."""
        config, cache, options = self._vllm_config, self._kv_cache_config, self._options
        parallel, models = config.parallel_config, end_warm_up()
        if options.storage is not None:
            require_visible_weights("vLLM", models(), weights_elsewhere(config))
        groups = _cpu_groups()
        if options.share and groups:
            self._use(find_identical(config, cache, models()))
        engine = [groups[name] for name in ("tp", "pcp", "pp") if groups]
        if (here := parallel.local_world_size) > 1:
            require_memory(
                here * options.host_memory, f"host_memory for {here} workers", all_ranks=True
            )
        rank = parallel.rank % parallel.world_size
        self._digests = Digests(models, rank, groups.get("dp"))
        # This collective call also makes every worker check the free memory before any pins some.
        self._first_digests = dict(gather_over((rank, self._digests.first()), engine))
        started, sharers = time.perf_counter(), groups.get("tp") if options.share else None
        self._worker = start_worker(
            self._block_map, options, self._caches, cache.num_blocks, parallel.rank, sharers
        )
        if options.storage is not None:
            storage = options.storage.where
            self._worker.attach_storage(
                storage,
                Shard(rank, parallel.world_size, self._identical.run),
                partial(name_kv, identifier(config, self._caches, storage.model)),
                combined(self._first_digests),
            )
        logger.info(
            "hiradix: %s ready in %.2f s, with the %s copy engine and the canary set to %r",
            format_size(options.host_memory),
            time.perf_counter() - started,
            self._worker.executor.engine.name,
            options.verify,
        )

    def get_handshake_metadata(self) -> _Handshake:
        return _Handshake(self._identical, self._first_digests)

    def answer_peers(self) -> None:
        self._digests.poll()

    def handle_preemptions(self, kv_connector_metadata: _Orders) -> None:
        """Start the step's orders here, as no other hook of vLLM comes before every forward."""
        if question := kv_connector_metadata.batch.question:
            self._digests.ask(question)
        self._digests.poll()
        self._registered.before_forward(kv_connector_metadata.batch)

    def wait_for_save(self) -> None:
        self._registered.after_forward(self._get_connector_metadata().batch)

    def get_transfer_results(self, finished_req_ids: set[str]) -> Any:
        loads = self._registered.finished_loads()
        failed = {request for request, succeeded in loads.items() if not succeeded}
        return base.KVConnectorTransferResults(finished_recving=set(loads), failed_recving=failed)

    def build_connector_worker_meta(self) -> _Reports | None:
        reports, stored = self._registered.take_reports(), self._registered.storage_results()
        answers = self._digests.take_answers()
        return _Reports(reports, stored, answers) if reports or stored or answers else None

    def shutdown(self) -> None:
        if self._recorder is not None:
            self._recorder.close()
        if self._worker is not None:
            self._worker.close()

    @property
    def _registered(self) -> HostOnlyWorker:
        assert self._worker is not None, "vLLM has not registered its KV cache"
        return self._worker

    # A request waits for its whole restore outside any forward, so CUDA graphs need no hooks.

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        pass

    def wait_for_layer_load(self, layer_name: str) -> None:
        pass

    def save_kv_layer(self, *args: Any, **kwargs: Any) -> None:
        pass
