"""What a user puts in `kv_connector_extra_config`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from hiradix._errors import InvalidArgumentError
from hiradix._runtime import Verify, require_mode
from hiradix._units import parse_size


class Options(NamedTuple):
    host_memory: int
    """Bytes for each worker."""
    verify: Verify = "off"
    pack: bool = False
    share: bool = True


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
    return Options(parse_size(given["host_memory"], "host_memory"), verify, **switches)
