"""One arena for the ranks of a machine that have identical KV.

It is a file without a name, which the first of them makes and the others open through /proc. So
it needs no /dev/shm, no other user can open it, and it ends with the last process that has it.
"""

from __future__ import annotations

import os
import secrets
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from operator import attrgetter
from typing import NamedTuple, TypeVar

import torch.distributed as dist

from hiradix._base.errors import HostMemoryError, InvalidArgumentError
from hiradix._base.layout import Layout
from hiradix._base.plans.copies import PLANES, ArenaShape
from hiradix._base.plans.host_pages import ALONE, Sharers, sharers_of
from hiradix._base.units import whole_number
from hiradix._runtime.ranks import gather, require_gloo, require_same, together
from hiradix._transfer.copy_engine import MakeCopyEngine, Resolve
from hiradix._transfer.device.pools import Pools
from hiradix._transfer.executor import Executor
from hiradix._transfer.host.memory import HostMemory, require_memory

T = TypeVar("T")


class MemoryFile(NamedTuple):
    """A file in memory. Other processes find it at `path`, which links to its random `name`."""

    path: str
    name: str

    def is_reachable(self) -> bool:
        """Whether this process can open the file. On another machine, `path` is some other file."""
        with suppress(OSError):
            return self.name in os.readlink(self.path)
        return False


@contextmanager
def memory_file(size: int = 0) -> Iterator[MemoryFile]:
    name = f"hiradix-{secrets.token_hex(16)}"
    with open(os.memfd_create(name), "r+b", buffering=0) as file:
        os.fchmod(file.fileno(), 0o600)
        file.truncate(size)
        yield MemoryFile(f"/proc/{os.getpid()}/fd/{file.fileno()}", name)


def find_sharers(group: dist.ProcessGroup | None, identical: int, shard: int = 0) -> Sharers:
    """Find the ranks with which this one shares an arena. This is a collective call.

    Each run of `identical` ranks is cut into the longest runs that can share memory. These are of
    equal length, because all ranks must plan alike. `shard` is this rank's index under context
    parallelism.
    """
    require_gloo(group)
    size, rank = (1, 0) if group is None else (group.size(), group.rank())
    require_same(group, {"identical_ranks": identical})
    if size % whole_number(identical, "identical_ranks", 1):
        cause = "there is no group" if group is None else f"the group has {size} ranks"
        raise InvalidArgumentError(f"identical_ranks is {identical}, but {cause}")
    if group is None or identical == 1:
        return ALONE
    with memory_file() as ours:
        files, shards = zip(*gather(group, (ours, shard)), strict=True)
        reaches = gather(group, [file.is_reachable() for file in files])
    if any(theirs != shards[r - r % identical] for r, theirs in enumerate(shards)):
        raise InvalidArgumentError(
            f"identical_ranks is {identical}, but context-parallel ranks hold different tokens"
        )
    for ranks in range(min(identical, PLANES), 1, -1):
        if identical % ranks == 0 and all(reaches[r][r - r % ranks] for r in range(size)):
            return Sharers(ranks, rank % ranks)
    return ALONE


def start_executor(
    pools: Pools,
    shape: ArenaShape,
    group: dist.ProcessGroup | None,
    resolve: Resolve | None = None,
    copy_engine: MakeCopyEngine | None = None,
) -> Executor:
    """Allocate the host arena, and return an executor for it.

    With a shared layout this is a collective call, which fails on all ranks or on none.
    """
    sharers = sharers_of(pools.layout)
    if sharers == ALONE or not shape.chunks:
        return Executor(pools, shape, resolve, copy_engine)
    assert group is not None
    _require_same_buffers(group, pools.layout)
    with ExitStack() as files:

        def make_file() -> MemoryFile | None:
            # Every rank checks the free memory before any takes its share.
            require_memory(shape.total_bytes, "the shared host tier", all_ranks=True)
            require_memory(shape.total_bytes // sharers.ranks)
            return None if sharers.ours else files.enter_context(memory_file(shape.total_bytes))

        file = gather(group, _together(group, make_file))[group.rank() - sharers.ours]
        host = _together(group, lambda: HostMemory(shape, file.path, sharers.planes))
    if pools.device.type == "cuda":  # Pinning would put other ranks' planes on our NUMA node.
        _together(group, lambda: host.touch(pools.device))
    return _together(group, lambda: Executor(pools, host, resolve, copy_engine))


def _require_same_buffers(group: dist.ProcessGroup, layout: Layout) -> None:
    ranks = sharers_of(layout).ranks
    facts = attrgetter("layer", "name", "row_bytes", "dtype", "tokens_per_row", "sharded")
    found = gather(group, [facts(buffer) for buffer in layout.buffers])
    for rank, buffers in enumerate(found):
        if buffers != found[first := rank - rank % ranks]:
            raise InvalidArgumentError(
                f"ranks {first} and {rank} are said to be identical, but have different buffers"
            )


def _together(group: dist.ProcessGroup, step: Callable[[], T]) -> T:
    return together(group, step, HostMemoryError, "set up the shared host tier")
