"""hiradix's own options, which come from the environment."""

from __future__ import annotations

import os
from pathlib import Path
from typing import cast, get_args

from hiradix._errors import InvalidArgumentError
from hiradix._planner.policy.eviction import Eviction, require_eviction
from hiradix._recording.file import as_path
from hiradix._runtime import Verify


def verify_mode(kv_canary: str) -> Verify:
    """`kv_canary` is SGLang's flag as the operator gave it, and comes before the variable."""
    mode = os.environ.get("HIRADIX_VERIFY") or "off"
    if mode not in get_args(Verify):
        raise InvalidArgumentError(f"HIRADIX_VERIFY must be off, log or raise, got {mode!r}")
    return cast(Verify, mode if kv_canary == "none" else kv_canary)


def pack_mode() -> bool | None:
    modes = {"auto": None, "on": True, "off": False}
    if (mode := os.environ.get("HIRADIX_PACK") or "auto") not in modes:
        raise InvalidArgumentError(f"HIRADIX_PACK must be auto, on or off, got {mode!r}")
    return modes[mode]


def eviction_mode() -> Eviction:
    """SGLang's own flag says "lru" unless it is given, so it cannot ask for that."""
    require_eviction(mode := os.environ.get("HIRADIX_EVICTION") or "learned", "HIRADIX_EVICTION")
    return cast(Eviction, mode)


def trace_path() -> Path | None:
    given = os.environ.get("HIRADIX_RECORD")
    return as_path(given, "HIRADIX_RECORD") if given else None


def share_mode() -> bool:
    if (mode := os.environ.get("HIRADIX_SHARE") or "on") not in ("on", "off"):
        raise InvalidArgumentError(f"HIRADIX_SHARE must be on or off, got {mode!r}")
    return mode == "on"
