"""hiradix's own options, which come from the environment."""

from __future__ import annotations

import os
from pathlib import Path
from typing import cast, get_args

from hiradix._base.options import Eviction, Verify, as_path, one_of


def verify_mode(kv_canary: str) -> Verify:
    """`kv_canary` is SGLang's flag as the operator gave it, and comes before the variable."""
    mode = _choice("HIRADIX_VERIFY", *get_args(Verify))
    return cast(Verify, mode if kv_canary == "none" else kv_canary)


def pack_mode() -> bool | None:
    modes = {"auto": None, "on": True, "off": False}
    return modes[_choice("HIRADIX_PACK", *modes)]


def eviction_mode() -> Eviction:
    """SGLang's own flag says "lru" unless it is given, so it cannot ask for that."""
    return cast(Eviction, _choice("HIRADIX_EVICTION", *get_args(Eviction)))


def trace_path() -> Path | None:
    given = os.environ.get("HIRADIX_RECORD")
    return as_path(given, "HIRADIX_RECORD") if given else None


def share_mode() -> bool:
    return _choice("HIRADIX_SHARE", "on", "off") == "on"


def _choice(variable: str, *choices: str) -> str:
    """The variable's value, which must be one of `choices` and is by default the first."""
    return one_of(os.environ.get(variable) or choices[0], choices, variable)
