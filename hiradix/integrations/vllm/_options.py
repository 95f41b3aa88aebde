"""What a user puts in `kv_connector_extra_config`."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any, NamedTuple

from hiradix._base.errors import InvalidArgumentError
from hiradix._base.units import parse_size
from hiradix._planner.frontends.waiting import Patience
from hiradix._planner.policy.eviction import Eviction, require_eviction
from hiradix._planner.recording.file import as_path
from hiradix._runtime.runtime import Verify, require_mode
from hiradix._storage.config import Storage
from hiradix._storage.url import StoreUrl
from hiradix.integrations._storage_options import StorageOptions


class Options(NamedTuple):
    host_memory: int
    """Bytes for each worker."""
    verify: Verify = "off"
    pack: bool = False
    share: bool = True
    storage: StorageOptions | None = None
    record: Path | None = None
    eviction: Eviction = "learned"


def parse_options(given: Mapping[str, Any], device: str, stages: int = 1) -> Options:
    if unknown := given.keys() - set(Options._fields):
        raise InvalidArgumentError(
            f"kv_connector_extra_config has {sorted(unknown)}, but hiradix's options are "
            f"{', '.join(Options._fields)}"
        )
    if "host_memory" not in given:
        raise InvalidArgumentError(
            'kv_connector_extra_config needs the host memory for each worker, as in {"host_memory":'
            ' "64GiB"}'
        )
    verify, pack = given.get("verify", "off"), given.get("pack", device == "cuda" and stages == 1)
    require_mode(verify)
    switches = {"pack": pack, "share": given.get("share", True)}
    for name, value in switches.items():
        if not isinstance(value, bool):
            raise InvalidArgumentError(f"{name} must be true or false, got {value!r}")
    host = parse_size(given["host_memory"], "host_memory")
    storage = None if given.get("storage") is None else _storage(given["storage"])
    record = None if given.get("record") is None else as_path(given["record"], "record")
    require_eviction(eviction := given.get("eviction", "learned"))
    return Options(host, verify, **switches, storage=storage, record=record, eviction=eviction)


def _storage(given: object) -> StorageOptions:
    """A URL, or an object with the arguments of `Storage` and of `Patience`."""
    options: dict[str, Any] = dict(given) if isinstance(given, Mapping) else {"url": given}
    waits, places = ([field.name for field in fields(kind)] for kind in (Patience, Storage))
    places.remove("shard")  # Each worker knows its own.
    if unknown := options.keys() - {*waits, *places}:
        raise InvalidArgumentError(
            f'"storage" has {sorted(unknown)}, but its options are {", ".join(places + waits)}'
        )
    patience = Patience(**{name: options.pop(name) for name in waits if name in options})
    where = Storage(**{"url": os.environ.get("HIRADIX_STORAGE"), "model": "-", **options})
    if "url" in options and StoreUrl(where.url).password:
        raise InvalidArgumentError(
            "the storage's URL in kv_connector_extra_config has a password, and vLLM logs its "
            'configuration. Change the password, leave "url" out, and set HIRADIX_STORAGE.'
        )
    return StorageOptions(where, patience)
