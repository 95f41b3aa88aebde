"""SGLang's storage backends and their extra configuration, as hiradix's stores."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any
from urllib.parse import urlencode

from sglang.srt.environ import envs
from sglang.srt.mem_cache.hybrid_cache.hybrid_cache_controller import HybridCacheController

from hiradix._base.errors import InvalidArgumentError, UnsupportedError
from hiradix._base.units import parse_size
from hiradix._planner.frontends.waiting import Patience
from hiradix._storage.config import Storage

_MOONCAKE_ONLY_IN_SGLANG = ("standalone_storage", "enable_egm_store_pool", "hbm_segment_size")


def url_from_environment() -> str:
    return os.environ.get("HIRADIX_STORAGE", "")


def read_options(
    backend: str,
    extra_config: str | None,
    folder: str | None = None,
    rank: int = 0,
    ranks: int = 1,
) -> tuple[Storage, Patience]:
    """`folder` is the server's `--file-storage-path`. The storage's `model` is only the operator's
    tag, to which the identity of the KV is added later."""
    try:
        extra, *patience, _ = HybridCacheController.parse_storage_backend_extra_config(extra_config)
        extra = {"file_storage_path": folder, **extra}
        storage = Storage(url_from_environment() or _url(backend, extra, rank, ranks), model="-")
    except InvalidArgumentError:
        raise
    except (AttributeError, OSError, RuntimeError, TypeError, ValueError) as error:
        raise InvalidArgumentError(
            f"the storage backend's configuration is wrong: {error}"
        ) from error
    size = _size(extra, "max_size", envs.SGLANG_HICACHE_FILE_BACKEND_MAX_SIZE)
    free = _size(extra, "min_free_space", envs.SGLANG_HICACHE_FILE_BACKEND_MIN_FREE_SPACE)
    tag = f"tag {extra.get('extra_backend_tag')!r}"
    return replace(storage, model=tag, size=size or None, min_free=free), Patience(*patience)


def _url(backend: str, extra: dict[str, Any], rank: int, ranks: int) -> Any:
    if backend == "file":
        folder = envs.SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR.get()
        return folder or extra.get("file_storage_path") or "/tmp/hicache"
    if backend == "mooncake":
        return _mooncake_url(extra, rank, ranks)
    raise UnsupportedError(
        f"hiradix has no storage backend {backend!r}: use file or mooncake, or set "
        "HIRADIX_STORAGE to a folder or to a URL such as shared://, s3://, valkey:// or mooncake://"
    )


def _size(extra: Mapping[str, Any], name: str, variable: Any) -> int:
    value = variable.get() if extra.get(name) is None else extra[name]
    return parse_size(int(value) if isinstance(value, float) else value or 0, name)


def _mooncake_url(extra: dict[str, Any], rank: int, ranks: int) -> str:
    from sglang.srt.mem_cache.storage.mooncake_store.mooncake_store import (
        load_mooncake_store_config,
    )

    config = load_mooncake_store_config(extra)
    for name in _MOONCAKE_ONLY_IN_SGLANG:
        if getattr(config, name):
            raise UnsupportedError(f"hiradix's Mooncake client does not have {name}: turn it off")
    options = {
        "local_hostname": config.local_hostname,
        "metadata_server": config.metadata_server,
        "global_segment_size": config.global_segment_size // ranks,
        "local_buffer_size": config.local_buffer_size,
        "protocol": config.protocol,
        "rdma_devices": config.device_name_for_rank(rank),
        "tenant_id": config.tenant_id,
        "enable_ssd_offload": str(config.enable_ssd_offload).lower(),
        "ssd_offload_path": config.ssd_offload_path or "",
    }
    return f"mooncake://{config.master_server_address}?{urlencode(options)}"
