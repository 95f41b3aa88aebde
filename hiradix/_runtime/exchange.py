"""The one collective call under all others, which no rank's death can leave waiting.

gloo alone leaves a survivor waiting for the group's timeout, 30 minutes by default, in two ways:

- A rank dies after it has served some of the others. The rest fail and leave, and those that were
  served wait for them. So a rank that fails closes its connections, which fails everybody.
- A connection breaks in the middle of a message, and gloo does not tell the call that waits for it.
  So a call that takes long looks for closed connections.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta

import torch
import torch.distributed as dist

from hiradix._base.errors import RankError

_PATIENCE = timedelta(seconds=0.5)
_UNUSED_TAG = 0x68697278  # Nobody sends with this tag, so a receive with it can only fail.


def exchange(group: dist.ProcessGroup, rows: torch.Tensor) -> torch.Tensor:
    """Send row r to rank r, and return a row from each rank. This is a collective call."""
    theirs, work = torch.empty_like(rows), None
    try:
        work = dist.all_to_all_single(theirs, rows, group=group, async_op=True)
        if work is not None:
            _wait(group, work)
    except RuntimeError as error:
        _disconnect(group)
        if work is not None and not work.is_completed():
            threading.Thread(None, _keep_alive, "hiradix-group", (group, work), daemon=True).start()
        raise RankError(f"another rank has ended, or does not answer: {error}") from error
    return theirs


@contextmanager
def failing_together(*groups: dist.ProcessGroup | None) -> Iterator[None]:
    """On a `RankError` inside the block, disconnect these groups so that nobody waits in them."""
    try:
        yield
    except RankError:
        for group in filter(None, groups):
            _disconnect(group)
        raise


def _wait(group: dist.ProcessGroup, work: dist.Work) -> None:
    """Wait for the work, and raise if a peer's connection closes before it has ended."""
    while not _ends_soon(work):
        try:
            for peer in _peers(group):
                _listen(group, peer)
        except RuntimeError:
            if not _ends_soon(work):  # The peer may have done its part before it ended.
                raise


def _ends_soon(work: dist.Work) -> bool:
    """Whether the work ends within a short wait. If it has failed, raise its error."""
    try:
        return work.wait(_PATIENCE)
    except RuntimeError:
        return work.is_completed() and work.wait()


def _disconnect(group: dist.ProcessGroup) -> None:
    """Close the group's connections. gloo does that only when a receive times out."""
    for peer in _peers(group):
        with suppress(RuntimeError):
            _listen(group, peer).wait(timedelta(milliseconds=1))


def _listen(group: dist.ProcessGroup, peer: int) -> dist.Work:
    """Start a receive, which raises at once if the connection to the peer is closed.

    On an open connection gloo keeps some 40 bytes for it, so only calls that are late may ask.
    """
    return group.recv([torch.empty(1, device="cpu")], peer, _UNUSED_TAG)


def _peers(group: dist.ProcessGroup) -> list[int]:
    return [rank for rank in range(group.size()) if rank != group.rank()]


def _keep_alive(group: dist.ProcessGroup, work: dist.Work) -> None:
    """Keep the group alive, as its destructor would make the process's exit wait for the work."""
    while not work.is_completed():
        time.sleep(_PATIENCE.total_seconds())
