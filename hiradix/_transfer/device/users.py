"""The streams that use a cache's pools, and how our own work is ordered after theirs."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from typing import TypeVar

import torch

from hiradix._transfer.device.gpu import (
    current_stream,
    is_captured,
    is_capturing,
    leave_to_parent,
    on_device,
    private_stream,
)

T = TypeVar("T")


class PoolUsers:
    """The CUDA streams that use the pools. On the CPU there are none.

    Any of them may be capturing a graph. Waiting for such a stream would pull ours into the
    capture, so ours waits for the last event that was recorded on it outside a capture.
    """

    def __init__(self, device: torch.device) -> None:
        self._device, self._on_gpu = device, device.type == "cuda"
        self._streams: dict[int, torch.cuda.Stream] = {}
        self._last_events: dict[int, torch.cuda.Event] = {}
        if self._on_gpu:
            leave_to_parent(self)

    def add(self, stream: torch.cuda.Stream | None = None) -> None:
        """Make every later copy wait for the work on this stream, by default the current one."""
        if stream is not None:
            self._streams[stream.cuda_stream] = stream
        elif self._on_gpu and current_stream(self._device) not in self._streams:
            self.add(torch.cuda.current_stream(self._device))

    def join(self) -> None:
        """Add a step's stream, and order it after the others, as steps read each other's pages."""
        self.add()
        if len(self._streams) > 1:
            self.outside_capture(self.catch_up)

    def record_use(self) -> None:
        """Note the work queued so far, so that copies follow it even if a capture begins next."""
        if any(self._streams):  # The default stream, whose handle is 0, cannot be captured.
            on_device(self._device, lambda: [self._last_event(h) for h in self._streams if h])

    def outside_capture(self, work: Callable[[], T]) -> T:
        """Call `work` on the current stream, unless that would put it in a graph.

        A finalizer can call the cache in mid-capture. Its work then runs on a stream of ours, and
        ends here, since the captured stream cannot be made to wait for it.
        """
        if not is_capturing(self._device):
            return on_device(self._device, work)

        def work_and_wait() -> T:
            self.catch_up()
            result = work()
            self._ours.synchronize()
            return result

        return on_device(self._device, work_and_wait, self._ours)

    def catch_up(self) -> None:
        """Order the current stream after the others, and add it. Call this in `outside_capture`."""
        self.add()
        if len(self._streams) > 1:
            self._follow_others(torch.cuda.current_stream(self._device))

    def stand_ins(self) -> list[torch.cuda.Stream]:
        """Streams whose queued work ends after that of all users, and that no other thread can
        begin to capture. Call this in `outside_capture`."""
        if not self._on_gpu:
            return []
        self.add()
        current = self._streams[current_stream(self._device)]
        if len(self._streams) == 1:
            return [current]
        self._follow_others(self._ours)
        return [current, self._ours]

    @cached_property
    def _ours(self) -> torch.cuda.Stream:
        return private_stream(self._device)

    def _follow_others(self, follower: torch.cuda.Stream) -> None:
        skipped = (current_stream(self._device), follower.cuda_stream)
        for handle in self._streams:
            if handle not in skipped and (event := self._last_event(handle)) is not None:
                follower.wait_event(event)

    def _last_event(self, handle: int) -> torch.cuda.Event | None:
        """Record an event on the stream unless it is being captured, and return its last one."""
        # This asks twice, as another thread may begin a capture at any moment. Recording an event
        # does a capture no harm. Only waiting for that event would.
        if not is_captured(handle):
            event = self._streams[handle].record_event()
            if not is_captured(handle):
                self._last_events[handle] = event
        return self._last_events.get(handle)
