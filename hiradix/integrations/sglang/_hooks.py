"""Every place where hiradix reaches into SGLang. None affects a server with another cache.

SGLang only logs what a plug-in raises as it loads, so the hooks refuse, and `install` does not.
It runs in every process of every server, so the rest of hiradix is imported where it is needed.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from importlib import import_module
from typing import Any

from hiradix._errors import UnsupportedError
from hiradix.integrations._patching import call_before

_NAME = "hiradix"
_Step = Callable[[Any], None]


def install() -> None:
    from sglang.srt.mem_cache.registry import register_radix_cache_backend

    register_radix_cache_backend(_NAME, _create)

    from sglang.srt.arg_groups.resolution_hooks import register_resolution_hook

    register_resolution_hook("handle_hicache")(_allow_context_parallelism)
    register_resolution_hook("validate_training_free_loop")(_end_resolution)  # The last step.


def _allow_context_parallelism(arguments: Any, step: _Step) -> None:
    """SGLang refuses a host tier beside `--dcp-size` where its own host pools cannot follow."""
    with contextlib.ExitStack() as stack:
        if _is_chosen(arguments):
            check = "arg_groups.hicache_hook", "resolve_hicache_dcp_compatibility"
            stack.callback(_switch_off(*check))
        step(arguments)


def _end_resolution(arguments: Any, step: _Step) -> None:
    """Refuse before any weights load, and keep SGLang's canary, which needs its own tree, off."""
    step(arguments)
    if _is_chosen(arguments):
        from sglang.srt.arg_groups.overrides import declare_resolution

        from hiradix.integrations.sglang._storage_options import url_from_environment
        from hiradix.integrations.sglang._support import check_arguments

        check_arguments(arguments)
        if url_from_environment() and arguments.hicache_storage_backend is None:
            # The scheduler prefetches only if there is some backend.
            declare_resolution(arguments, _NAME, hicache_storage_backend="file")
        declare_resolution(arguments, _NAME, kv_canary="none", kv_canary_sweep_interval=0)


def _create(context: Any) -> Any:
    _require_version()
    from sglang.srt.runtime_context import get_observability

    from hiradix.integrations.sglang._startup import create

    if get_observability().kv_canary != "none":
        raise UnsupportedError(
            "--kv-canary needs hiradix's hook on SGLang's arguments, but they were resolved "
            "without it. Load SGLang's plug-ins first, or set HIRADIX_VERIFY instead."
        )
    cache = create(context)
    # SGLang calls this next, to give a draft a host pool of its own. Ours copies the draft too.
    _switch_off("mem_cache.kv_cache_builder", "maybe_register_hicache_draft")
    _announce_weight_updates()
    _touch_on_arrival()
    return cache


@functools.cache
def _touch_on_arrival() -> None:
    """SGLang refreshes the prefixes in its queue only on every 32nd pass."""
    from sglang.srt.managers.scheduler import Scheduler
    from sglang.srt.mem_cache.common import touch_waiting_prefix

    def touch(scheduler: Any, req: Any, *_: Any, **__: Any) -> None:
        touch_waiting_prefix(req, scheduler.tree_cache)

    call_before(Scheduler, "_prefetch_kvcache", touch)


@functools.cache
def _announce_weight_updates() -> None:
    """Every update of the weights passes one of two methods, whether it flushes or not."""
    from sglang.srt.managers.scheduler_components import weight_updater

    def announce(manager: Any, *_: Any, **__: Any) -> None:
        manager.scheduler.tree_cache.weights_are_changing()

    for name in ("_observe_weight_load", "begin_weight_update"):
        call_before(weight_updater.SchedulerWeightUpdaterManager, name, announce)


def _is_chosen(arguments: Any) -> bool:
    if chosen := arguments.radix_cache_backend == _NAME:
        _require_version()
    return bool(chosen)


def _require_version() -> None:
    import sglang

    from hiradix.integrations._versions import require_version

    require_version("SGLang", sglang.__version__)


def _switch_off(module: str, name: str) -> Callable[[], None]:
    """Make a function do nothing for the callers in its own module. Returns the undoing."""
    members = vars(import_module(f"sglang.srt.{module}"))
    functions = [value for value in members.values() if hasattr(value, "__code__")]
    if name not in members or not any(name in f.__code__.co_names for f in functions):
        raise UnsupportedError(
            f"hiradix must replace {name} in sglang.srt.{module}, but this SGLang does not call "
            "it there. Use an unmodified release."
        )
    original, members[name] = members[name], lambda *_, **__: None
    return lambda: members.update({name: original})
