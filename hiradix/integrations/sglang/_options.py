"""hiradix's own options, which come from the environment, and those that it sets for SGLang."""

from __future__ import annotations

import math
import os
from collections.abc import Collection
from typing import Any, get_args

from sglang.srt import utils
from sglang.srt.arg_groups.model_override_base import resolving_view
from sglang.srt.arg_groups.overrides import declare_resolution

from hiradix._base.options import Eviction, Verify, as_path, one_of
from hiradix._base.units import parse_duration
from hiradix._transfer.cuda_copy_engine import Tuning, gpu_bytes
from hiradix.integrations._releases import trial
from hiradix.integrations._releases.release import Release
from hiradix.integrations.sglang._releases import SERVER
from hiradix.integrations.sglang._storage_options import url_from_environment

_PACK = {"auto": None, "on": True, "off": False}


class Environment:
    """The checked variables. `arguments` are SGLang's, as the operator gave them."""

    def __init__(self, arguments: Any) -> None:
        self.verify: Verify = _choice("HIRADIX_VERIFY", get_args(Verify))
        if arguments.kv_canary != "none":
            self.verify = arguments.kv_canary
        if trial.folder():
            self.verify = "raise"
        elif self.verify == "off" and not Release.running(SERVER).is_supported:
            self.verify = "log"
        self.pack = _PACK[_choice("HIRADIX_PACK", _PACK)]
        self.share = _choice("HIRADIX_SHARE", ("on", "off")) == "on"
        # SGLang's own flag says "lru" unless it is given, so it cannot ask for that.
        self.eviction: Eviction = _choice("HIRADIX_EVICTION", get_args(Eviction))
        ttl = os.environ.get("HIRADIX_TTL")
        self.ttl = parse_duration(ttl, "HIRADIX_TTL") if ttl else None
        record = os.environ.get("HIRADIX_RECORD")
        self.record = as_path(record, "HIRADIX_RECORD") if record else None


def adjust_arguments(arguments: Any) -> None:
    """Set what hiradix needs of SGLang. SGLang's canary stays off, as it needs its own tree."""
    _leave_gpu_memory(arguments)
    if trial.folder():
        declare_resolution(arguments, "hiradix", hicache_storage_backend=None)
    elif url_from_environment() and arguments.hicache_storage_backend is None:
        # The scheduler prefetches only if there is some backend.
        declare_resolution(arguments, "hiradix", hicache_storage_backend="file")
    declare_resolution(arguments, "hiradix", kv_canary="none", kv_canary_sweep_interval=0)


def _leave_gpu_memory(arguments: Any) -> None:
    """SGLang's default for its pools leaves room only for what it needs itself."""
    view = resolving_view(arguments)
    is_default = arguments.mem_fraction_static is None and view.enable_hierarchical_cache
    if is_default and view.device == "cuda" and (mib := utils.get_device_memory_capacity("cuda")):
        host = view.hicache_size * 1e9 or view.hicache_ratio * mib * 2**20
        share = gpu_bytes(Tuning(), int(host)) / (mib * 2**20)
        fraction = math.floor(1000 * (view.mem_fraction_static - share)) / 1000
        declare_resolution(arguments, "hiradix", mem_fraction_static=fraction)


def _choice(variable: str, choices: Collection[str]) -> Any:
    """The variable's value, which must be one of `choices` and is by default the first."""
    return one_of(os.environ.get(variable) or next(iter(choices)), choices, variable)
