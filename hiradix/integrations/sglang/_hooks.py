"""Every place where hiradix reaches into SGLang. None affects a server with another cache.

SGLang only logs what a plug-in raises as it loads, so the hooks refuse, and `register` does not.
Every process of every server loads this module, so whatever is heavy is imported where it is used.
"""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable
from importlib import import_module
from typing import Any

from hiradix._base.errors import UnsupportedError
from hiradix.integrations._patching import call_before, call_instead
from hiradix.integrations._releases import trial
from hiradix.integrations._releases.release import Release
from hiradix.integrations.sglang._releases import SERVER

_NAME = "hiradix"
_Step = Callable[[Any], None]
_Test = Callable[[Any], bool]

_UPDATES = (
    *("update_weights_from_disk", "update_weights_from_distributed"),
    *("update_weights_from_tensor", "update_weights_from_ipc"),
    *("begin_weight_update", "plugin_weight_update", "end_weight_update"),
)
# The methods of SGLang's weight updater, each with whether a request to it may write weights.
_WRITES_WEIGHTS: dict[str, _Test] = {
    **dict.fromkeys(_UPDATES, lambda _: True),
    **dict.fromkeys(
        ("release_memory_occupation", "resume_memory_occupation"),
        lambda request: not request.tags or "weights" in request.tags,
    ),
    "check_weights": lambda request: (
        request.action not in ("snapshot", "compare", "checksum", "raw_checksum")
    ),
}


def register() -> None:
    """Offer the cache to SGLang. This is the entry point in the group `sglang.srt.plugins`."""
    from sglang.srt.mem_cache.registry import register_radix_cache_backend

    register_radix_cache_backend(_NAME, _create)
    _hook_resolution()
    if (
        "sglang.srt.entrypoints.http_server" in sys.modules
    ):  # A further HTTP worker resolves nothing.
        _hook_http_server()


@functools.cache
def _hook_resolution() -> None:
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
    """Check and adjust the server's options before any weights load."""
    step(arguments)
    if _is_chosen(arguments):
        from hiradix.integrations.sglang._options import adjust_arguments
        from hiradix.integrations.sglang._support import check_arguments

        check_arguments(arguments)
        adjust_arguments(arguments)
        _hook_http_server()


@functools.cache
def _hook_http_server() -> None:
    from sglang.srt.managers.tokenizer_control_mixin import TokenizerControlMixin
    from sglang.srt.runtime_context import get_memory

    def add(manager: Any) -> None:
        if get_memory().radix_cache_backend == _NAME:
            from hiradix.integrations.sglang._deletion_route import add_route

            add_route(manager)

    call_before(TokenizerControlMixin, "init_communicators", add)


def _create(context: Any) -> Any:
    Release.running(SERVER).require_usable()
    _hook_resolution()  # If it failed in `register`, SGLang has only logged that.
    from hiradix.integrations.sglang._startup import create

    cache = create(context)
    # SGLang calls this next, to give a draft a host pool of its own. Ours copies the draft too.
    _switch_off("mem_cache.kv_cache_builder", "maybe_register_hicache_draft")
    _hook_scheduler()
    return cache


@functools.cache
def _hook_scheduler() -> None:
    from sglang.srt.distributed.communication_op import (
        control_request_all_gather_object,
        control_request_barrier,
    )
    from sglang.srt.managers.io_struct import ClearHiCacheReqOutput, RpcReqOutput
    from sglang.srt.managers.scheduler import Scheduler
    from sglang.srt.managers.scheduler_components import weight_updater
    from sglang.srt.mem_cache.common import touch_waiting_prefix

    from hiradix.integrations.sglang._deletion_route import METHOD

    def touch(scheduler: Any, req: Any, *_: Any, **__: Any) -> None:
        """SGLang refreshes the prefixes in its queue only on every 32nd pass."""
        touch_waiting_prefix(req, scheduler.tree_cache)

    def clear(_method: object, scheduler: Any, _request: object) -> Any:
        """SGLang reports success, whatever became of a clear."""
        if (
            trial.folder()
        ):  # It has no storage, and the doctor needs a call that reaches every rank.
            return ClearHiCacheReqOutput(success=scheduler.tree_cache.overwrite_device())
        return ClearHiCacheReqOutput(success=scheduler.tree_cache.clear_store())

    def rpc(method: Callable[..., Any], scheduler: Any, request: Any) -> Any:
        """SGLang would log the salt, and in a pipeline it would wait for the last stage's reply."""
        if request.method != METHOD:
            return method(scheduler, request)
        reqs = (req for reqs in scheduler.request_lists().values() for req in reqs)
        message = scheduler.tree_cache.deletion_steps.take(reqs, **request.parameters)
        scheduler.tree_cache.publish_metrics()
        reply = RpcReqOutput(success=message is None, message=message or "")
        return scheduler.send_control_output(reply, request)

    def update_adapters(method: Callable[..., Any], scheduler: Any, *arguments: Any) -> Any:
        reply = method(scheduler, *arguments)
        scheduler.tree_cache.follow_adapters(control_request_all_gather_object)
        return reply

    def start(method: Callable[..., None], scheduler: Any) -> None:
        """SGLang shows a cache no draft model, but its weight updater knows them all."""
        method(scheduler)
        selected = scheduler.weight_updater._select_runners  # noqa: SLF001
        scheduler.tree_cache.start_storage(lambda: [runner for _, runner in selected()])

    def update(writes: _Test, method: Callable[..., Any], manager: Any, request: Any) -> Any:
        """SGLang tells a cache of a weight update only if the update flushes it."""
        if not writes(request):
            return method(manager, request)
        (cache := manager.scheduler.tree_cache).begin_weight_update()
        reply = method(manager, request)
        if manager._session is None and "weights" not in manager.offload_tags:  # noqa: SLF001
            cache.end_weight_update()
        control_request_barrier()  # So that storage is on again when the caller has the reply.
        cache.turn_storage_on()
        return reply

    call_before(Scheduler, "_prefetch_kvcache", touch)
    call_instead(Scheduler, "clear_hicache_storage_wrapped", clear)
    call_instead(Scheduler, "handle_rpc_request", rpc)
    call_instead(Scheduler, "_run_lora_update", update_adapters)
    call_instead(Scheduler, "init_weight_updater", start)
    for name, writes in _WRITES_WEIGHTS.items():
        owner = weight_updater.SchedulerWeightUpdaterManager
        call_instead(owner, name, functools.partial(update, writes))


def _is_chosen(arguments: Any) -> bool:
    if chosen := arguments.radix_cache_backend == _NAME:
        Release.running(SERVER).require_usable()
    return bool(chosen)


def _switch_off(module: str, name: str) -> Callable[[], None]:
    """Make a function do nothing for the callers in its own module. The result undoes that."""
    members = vars(import_module(f"sglang.srt.{module}"))
    functions = [value for value in members.values() if hasattr(value, "__code__")]
    if name not in members or not any(name in f.__code__.co_names for f in functions):
        raise UnsupportedError(
            f"hiradix must replace {name} in sglang.srt.{module}, but this SGLang does not call "
            "it there. Use an unmodified release."
        )
    original, members[name] = members[name], lambda *_, **__: None
    return lambda: members.update({name: original})
