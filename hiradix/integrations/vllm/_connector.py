"""vLLM's connector. This module has its calls in a worker and in the API server."""

from __future__ import annotations

import time
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from vllm.distributed import parallel_state
from vllm.distributed.kv_transfer.kv_connector.v1 import base

from hiradix._base.plans.orders import AdapterReport, Answer, CopyReport, DeletionReport
from hiradix._base.plans.storage import StorageResult
from hiradix._base.units import format_size
from hiradix._planner.frontends.host_only.doubt import combined
from hiradix._runtime.host_only_worker import HostOnlyWorker
from hiradix._storage.encoding import Shard
from hiradix._transfer.host.memory import require_memory
from hiradix.integrations._identical import gather_over
from hiradix.integrations._weights import require_visible_weights
from hiradix.integrations.vllm._adapters import LoadedAdapters
from hiradix.integrations.vllm._digests import Digests
from hiradix.integrations.vllm._groups import Identical, block_map_of, find_identical, places_of
from hiradix.integrations.vllm._handshake import Handshake, Worker, sizes_of
from hiradix.integrations.vllm._hooks import hook_workers
from hiradix.integrations.vllm._identity import kv_namer, options_that_matter
from hiradix.integrations.vllm._metrics import Changes, Series
from hiradix.integrations.vllm._scheduler import Orders, SchedulerCalls, logger
from hiradix.integrations.vllm._worker import (
    end_warm_up,
    models_of,
    start_worker,
    weights_elsewhere,
)

_GROUPS = {
    "tp": parallel_state.get_tp_group,
    "pcp": parallel_state.get_pcp_group,
    "pp": parallel_state.get_pp_group,
    "dp": parallel_state.get_dp_group,
}

hook_workers()


@dataclass
class _Reports(base.KVConnectorWorkerMetadata):  # type: ignore[misc]
    reports: list[CopyReport]
    stored: list[StorageResult]
    answers: list[Answer]
    deletions: list[DeletionReport]
    adapters: list[AdapterReport]

    def aggregate(self, other: _Reports) -> _Reports:
        return _Reports(**{name: ours + getattr(other, name) for name, ours in vars(self).items()})


class HiradixConnector(SchedulerCalls):
    """vLLM makes one connector for its scheduler and one for each worker."""

    _worker: HostOnlyWorker | None = None
    _adapters: LoadedAdapters | None = None

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, Any] | None = None) -> Changes:
        return Changes(data or {})

    @classmethod
    def build_prom_metrics(cls, *args: Any, **kwargs: Any) -> Series:
        return Series(*args, **kwargs)

    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        self._caches = kv_caches

    def on_kv_cache_ready(self) -> None:
        """vLLM always calls this after the warm-up, so its worker and model are known by now."""
        config, cache, options = self._vllm_config, self._kv_cache_config, self.options
        parallel, theirs = config.parallel_config, end_warm_up()
        models = partial(models_of, theirs)
        if options.storage is not None:
            require_visible_weights("vLLM", models(), weights_elsewhere(config))
        kinds = _GROUPS if parallel_state.model_parallel_is_initialized() else {}
        groups = {kind: get_group().cpu_group for kind, get_group in kinds.items()}
        engine = [group for kind, group in groups.items() if kind != "dp"]
        identical = Identical()
        if options.share and engine:
            identical = find_identical(config, cache, models(), *engine)
        places = places_of(cache)
        block_map = block_map_of(config, cache, places, options.verify, identical)
        if (here := parallel.local_world_size) > 1:
            require_memory(
                here * options.host_memory, f"host_memory for {here} workers", all_ranks=True
            )
        rank = parallel.rank % parallel.world_size
        self.digests = Digests(models, rank, groups.get("dp"))
        block_sizes = [group.block_size for group in block_map.groups]
        sizes = sizes_of(block_map, options.host_memory, cache.num_blocks, block_sizes)
        # This collective call also makes every worker check the free memory before any pins some.
        workers = dict(gather_over((rank, Worker(self.digests.first(), sizes)), engine))
        self._handshake, started = Handshake(identical, places, workers), time.perf_counter()
        self._worker = start_worker(
            block_map, options, self._caches, cache.num_blocks, parallel.rank, groups.get("tp")
        )
        if (storage := options.storage) is not None:
            shard = Shard(rank, parallel.world_size, identical.run)
            name_of = kv_namer(config, self._caches, storage.model)
            weights = combined(self._handshake.digests)
            self._worker.attach_storage(storage, shard, name_of, weights, options.ttl)
        if self._by_content:
            manager = theirs().model_runner.lora_manager
            self._adapters = LoadedAdapters(manager, rank, options_that_matter(config.lora_config))
        logger.info(
            "hiradix: %s ready in %.2f s, with the %s copy engine and the canary set to %r",
            format_size(options.host_memory),
            time.perf_counter() - started,
            self._worker.executor.copy_engine.name,
            options.verify,
        )

    def get_handshake_metadata(self) -> Handshake:
        return self._handshake

    def handle_preemptions(self, kv_connector_metadata: Orders) -> None:
        """Start the step's orders here, as no other hook of vLLM comes before every forward."""
        if question := kv_connector_metadata.batch.question:
            self.digests.ask(question)
            if self._adapters:
                self._adapters.doubt()
        self.digests.poll()
        if self._adapters and (adapters := kv_connector_metadata.batch.adapters) is not None:
            self._adapters.keep(adapters)
        self.worker.before_forward(kv_connector_metadata.batch)

    def start_load_kv(self, *args: Any, **kwargs: Any) -> None:
        """Do nothing. A request waits for its whole restore outside any forward, so CUDA graphs
        need no hooks."""

    wait_for_layer_load = save_kv_layer = start_load_kv

    def wait_for_save(self) -> None:
        self.worker.after_forward(self._get_connector_metadata().batch)

    def get_transfer_results(self, finished_req_ids: set[str]) -> Any:
        loads = self.worker.finished_loads()
        failed = {request for request, succeeded in loads.items() if not succeeded}
        return base.KVConnectorTransferResults(finished_recving=set(loads), failed_recving=failed)

    def build_connector_worker_meta(self) -> _Reports | None:
        reports = _Reports(
            self.worker.take_reports(),
            self.worker.storage_results(),
            self.digests.take_answers(),
            self.worker.finished_deletions(),
            self._adapters.take_reports() if self._adapters else [],
        )
        return reports if any(vars(reports).values()) else None

    def shutdown(self) -> None:
        super().shutdown()
        if self._worker is not None:
            self._worker.close()

    @property
    def worker(self) -> HostOnlyWorker:
        assert self._worker is not None, "vLLM has not registered its KV cache"
        return self._worker
