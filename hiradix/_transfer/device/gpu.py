"""Using a GPU as a guest: beside graph captures, on any current device, and across a fork.

torch has no call for a thread's capture mode, for the capture status of a stream that is not
current, or for a stream of one's own. Those go to the driver, so they need no extension.
"""

from __future__ import annotations

import ctypes
import functools
import os
import weakref
from collections import defaultdict
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

from hiradix._base.errors import InvalidArgumentError

T = TypeVar("T")

_RELAXED = 2  # CU_STREAM_CAPTURE_MODE_RELAXED
_NON_BLOCKING = 1  # CU_STREAM_NON_BLOCKING
_NO_CONTEXT = 201  # CUDA_ERROR_INVALID_CONTEXT
_HIGH_PRIORITY = -1

_idle_streams: defaultdict[int, list[int]] = defaultdict(list)
_parents_own: weakref.WeakSet[Any] = weakref.WeakSet()
_inherited: set[int] = set()


class _Tenancy:
    """Stands in for a stream in a finalizer, as a weak reference to one crashes torch 2.11."""


@functools.cache
def _driver() -> Any:
    return ctypes.PyDLL("libcuda.so.1")  # These calls are too short to give up the GIL for.


def _check(status: int, what: str) -> None:
    if status:
        raise RuntimeError(f"{what} failed with CUDA driver error {status}")


def current_stream(device: torch.device) -> int:
    """The current stream's handle. torch's public call makes an object, at 20 times the cost."""
    return int(torch._C._cuda_getCurrentRawStream(device.index))  # noqa: SLF001


def is_captured(stream: int) -> bool:
    """Whether work for this stream would go into a graph. The default stream's never does."""
    if not stream:
        return False
    capture = ctypes.c_int()
    status = _driver().cuStreamIsCapturing(ctypes.c_void_p(stream), ctypes.byref(capture))
    if status != _NO_CONTEXT:  # A thread that has not used the GPU yet has begun no capture.
        _check(status, "cuStreamIsCapturing")
    return bool(capture.value)


def is_capturing(device: torch.device) -> bool:
    """Whether the current stream of `device`, which need not be the current one, is captured."""
    return device.type == "cuda" and is_captured(current_stream(device))


def refuse_capture(device: torch.device, what: str) -> None:
    if is_capturing(device):
        raise InvalidArgumentError(f"{what} cannot be part of a CUDA graph: do it before capture")


def on_device(
    device: torch.device, work: Callable[[], T], stream: torch.cuda.Stream | None = None
) -> T:
    """Call `work` with `device`, and `stream` if given, as the current ones.

    While any thread captures a graph, CUDA answers an allocation, or a query of an unrelated
    event, by ruining the capture. `work` is exempt from that. This is no context manager because
    an interrupt can skip the exit of one, which would leave the caller on our stream.
    """
    if device.type != "cuda":
        return work()
    their_device, mode = torch.cuda.current_device(), ctypes.c_int(_RELAXED)
    their_stream = None if stream is None else torch.cuda.current_stream(device)
    exchange_mode = _driver().cuThreadExchangeStreamCaptureMode

    def leave() -> None:
        if mode.value != _RELAXED:
            exchange_mode(ctypes.byref(mode))
        if their_stream is not None:
            torch.cuda.set_stream(their_stream)
        if their_device != device.index:
            # Unlike `set_device`, this opens no context on a GPU that has none.
            torch.cuda._maybe_exchange_device(their_device)  # noqa: SLF001

    try:
        if their_device != device.index:
            torch.cuda.set_device(device)
        _require_context(device.index)
        _check(exchange_mode(ctypes.byref(mode)), "cuThreadExchangeStreamCaptureMode")
        if stream is not None:
            torch.cuda.set_stream(stream)
        result = work()
        leave()
    except BaseException:
        leave()
        raise
    return result


def _require_context(index: int) -> None:
    """Give a new thread the driver's context. It has none, though torch takes it to be on GPU 0."""
    driver, context = _driver(), ctypes.c_void_p()
    _check(driver.cuCtxGetCurrent(ctypes.byref(context)), "cuCtxGetCurrent")
    if not context:
        status = driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), index)
        _check(status or driver.cuCtxSetCurrent(context), "opening the GPU's context")


def private_stream(device: torch.device) -> torch.cuda.Stream:
    """A stream that nobody else has. torch deals out the same 32, also to those who capture.

    Its priority is high: a short kernel that waits behind compute leaves the link idle.
    """

    def create() -> int:
        new = ctypes.c_void_p()
        status = _driver().cuStreamCreateWithPriority(
            ctypes.byref(new), _NON_BLOCKING, _HIGH_PRIORITY
        )
        _check(status, "cuStreamCreateWithPriority")
        return new.value or 0

    idle = _idle_streams[device.index]
    try:
        handle = idle.pop()
    except IndexError:
        handle = on_device(device, create)
    stream: Any = torch.cuda.ExternalStream(handle, device)
    # Reused and never destroyed, as torch's allocators remember the streams of their blocks.
    stream.tenancy = _Tenancy()
    weakref.finalize(stream.tenancy, idle.append, handle)
    return cast(torch.cuda.Stream, stream)


def leave_to_parent(owner: object) -> None:
    """Keep a forked child from freeing `owner`, whose threads, events and mappings it lacks."""
    _parents_own.add(owner)


def is_inherited(owner: object) -> bool:
    """Whether `owner` was left to a process that this one was forked from."""
    return id(owner) in _inherited


def _after_fork() -> None:
    for owner in _parents_own:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(owner))  # Outlasts the interpreter's exit.
        _inherited.add(id(owner))


os.register_at_fork(after_in_child=_after_fork)
