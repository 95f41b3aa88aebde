"""The connector's answer to each of vLLM's questions, as a release may change any default."""

from __future__ import annotations

from typing import Any

from vllm import envs
from vllm.config.kv_transfer import KVCacheAccess
from vllm.distributed.kv_transfer.kv_connector.v1 import base
from vllm.v1.kv_cache_layout import KVCacheLayout


class Capabilities(base.KVConnectorBase_V1, base.SupportsHMA):  # type: ignore[misc]
    requires_kv_delivery = False
    supports_divergent_local_hybrid_hits = True
    supports_load_range = False
    supports_transfer_polling = True
    has_unordered_loads = True

    @classmethod
    def supports_lookahead_block_hashes(cls, kv_transfer_config: Any) -> bool:
        return True

    @classmethod
    def supports_sleep_mode(cls, kv_transfer_config: Any) -> bool:
        return False

    @classmethod
    def supports_checkpoint(cls, vllm_config: Any) -> bool:
        return False

    @classmethod
    def only_restores_canonical_kv(cls, kv_transfer_config: Any) -> bool:
        return True

    @classmethod
    def requests_sliding_window_replay(cls, kv_transfer_config: Any) -> bool:
        return False

    @classmethod
    def requires_piecewise_for_cudagraph(cls, extra_config: Any) -> bool:
        return False

    @classmethod
    def get_required_kvcache_layout(cls, vllm_config: Any) -> None:
        return None

    @classmethod
    def kv_cache_access(cls, kv_transfer_config: Any) -> Any:
        """With a head-major layout, vLLM's extensible cache has no tensors for a connector.
        `LEGACY_IPC` is the answer that makes vLLM do without that cache."""
        # An unknown name passes: vLLM's older names are all compact, and it refuses a wrong one.
        layout = KVCacheLayout.__members__.get(envs.VLLM_KV_CACHE_LAYOUT)
        is_compact = layout is None or layout.is_block_compact
        return KVCacheAccess.IN_PROCESS if is_compact else KVCacheAccess.LEGACY_IPC
