"""What a user puts in `kv_connector_extra_config`."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import fields
from typing import Any

from hiradix._base.errors import InvalidArgumentError
from hiradix._base.options import CacheOptions, as_bool
from hiradix._planner.frontends.waiting import Patience
from hiradix._storage.config import Storage
from hiradix._storage.url import StoreUrl

_NAMES = ("host_memory", "verify", "pack", "share", "storage", "record", "eviction", "ttl")


class Options(CacheOptions):
    """The connector's options. `host_memory` is for each worker, and `storage.model` is only the
    operator's tag, to which the identity of the KV is added later."""

    pack: bool
    storage: Storage | None

    def __init__(
        self, *args: Any, pack: bool = False, share: bool = True, storage: Any = None, **common: Any
    ) -> None:
        super().__init__(*args, **common)
        self.pack, self.share = as_bool(pack, "pack"), as_bool(share, "share")
        self.storage, self.patience = (None, Patience()) if storage is None else _storage(storage)


def parse_options(given: Mapping[str, Any], device: str, stages: int = 1) -> Options:
    _require_known(given, _NAMES, "kv_connector_extra_config")
    if "host_memory" not in given:
        raise InvalidArgumentError(
            'kv_connector_extra_config needs the host memory for each worker, as in {"host_memory":'
            ' "64GiB"}'
        )
    return Options(**{"pack": device == "cuda" and stages == 1, **given})


def _storage(given: object) -> tuple[Storage, Patience]:
    """Parse a URL, or a mapping with the arguments of `Storage` and of `Patience`."""
    options: dict[str, Any] = dict(given) if isinstance(given, Mapping) else {"url": given}
    waits, places = ([field.name for field in fields(kind)] for kind in (Patience, Storage))
    places.remove("shard")  # Each worker knows its own.
    _require_known(options, places + waits, '"storage"')
    patience = Patience(**{name: options.pop(name) for name in waits if name in options})
    where = Storage(**{"url": os.environ.get("HIRADIX_STORAGE"), "model": "-", **options})
    if "url" in options and StoreUrl(where.url).secrets:
        raise InvalidArgumentError(
            "the storage's URL in kv_connector_extra_config has a password, and vLLM logs its "
            'configuration. Change the password, leave "url" out, and set HIRADIX_STORAGE.'
        )
    return where, patience


def _require_known(given: Mapping[str, Any], names: Sequence[str], what: str) -> None:
    if unknown := sorted(given.keys() - set(names)):
        raise InvalidArgumentError(f"{what} has {unknown}, but its options are {', '.join(names)}")
