"""Which of a server's tensor-parallel ranks have identical KV."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist

from hiradix._base.plans.host_pages import ALONE, Sharers, sharers_of
from hiradix._planner.planner import Planner
from hiradix._runtime.exchange import failing_together
from hiradix._runtime.ranks import gather
from hiradix._runtime.shared_arena import find_sharers


def gather_over(ours: object, groups: Sequence[dist.ProcessGroup]) -> list[Any]:
    """Gather a value from every rank of a grid, whose lines through this rank are the `groups`."""
    found = [ours]
    with failing_together(*groups):
        for group in groups:
            found = [item for line in gather(group, found) for item in line]
    return found


def head_replicas(models: Iterable[torch.nn.Module], attention: type) -> Iterator[tuple[Any, int]]:
    """Yield each `attention` layer, and how many ranks in a row compute the same KV heads for it.

    The projection beside the layer says so. A model's configuration does not: its windows, its
    draft or single layers may have other numbers of heads, under names of their own.
    """
    for parent in (module for model in models for module in model.modules()):
        for layer in parent.children():
            if isinstance(layer, attention):
                counts = (
                    vars(module).get("num_kv_head_replicas", 0) for module in parent.modules()
                )
                yield layer, math.gcd(*counts) or 1


def best_run(buffers: Sequence[tuple[int, int]]) -> int:
    """Return the run of identical ranks that saves most. A buffer is its bytes and its replicas."""

    def saved(run: int) -> float:
        return sum(size for size, replicas in buffers if replicas % run == 0) * (1 - 1 / run)

    return max(sorted({1, *(replicas for _, replicas in buffers)}), key=saved)


def agree_on_sharers(
    run: int, group: dist.ProcessGroup, others: Sequence[dist.ProcessGroup]
) -> Sharers:
    """This is a collective call in the tensor-parallel `group` and in `others` that plan alike."""
    with failing_together(group, *others):
        run = math.gcd(group.size(), *gather_over(run, [group, *others]))
        ranks = math.gcd(*gather_over(find_sharers(group, run).ranks, others))
    return Sharers(ranks, group.rank() % ranks)


def describe_room(planner: Planner[Any]) -> str:
    sharers, pages = sharers_of(planner.layout), planner.most_host_pages()
    who = "" if sharers == ALONE else f", which {sharers.ranks} identical ranks share,"
    tokens = pages * planner.layout.page_size
    return f"the host tier{who} holds up to {tokens:,} tokens"
