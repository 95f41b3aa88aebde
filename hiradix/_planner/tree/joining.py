"""Which neighbouring nodes become one again.

Every request cuts its path where its windows start and end. If the cuts stayed, each request would
walk a node for every earlier turn of its conversation, and every earlier user of a shared prompt.
"""

from __future__ import annotations

from hiradix._base.layout import FULL
from hiradix._planner.tree.node import Node, Part
from hiradix._planner.tree.radix import Radix

# A joined node is at most a usual prefill chunk, because a join copies both nodes and the host
# evicts a node as a whole.
_LONGEST_TOKENS = 8192
_CROWD = 4  # This many holds on a node are a crowd. One request and its restores have fewer.
_STEPS = 8  # A crowd's cuts are this fraction of a window apart.


def shared_start(radix: Radix, tip: Node, component: int, page: int) -> int:
    """Return where to cut for a window from `page`: there, or a little earlier in a crowd.

    Nodes cannot be joined while holds start between them, so those that run together share cuts.
    """
    if component == FULL or page >= tip.end:
        return page
    node = tip
    while node.parent is not None and node.start > page:
        node = node.parent
    if node.parts[FULL].locks < _CROWD:
        return page
    geometry = radix.geometry
    step = max(1, (geometry.components[component].window or 0) // _STEPS // geometry.page_size)
    return max(node.start, page - page % step)


def join_path(radix: Radix, tip: Node, slack: int) -> None:
    """Join neighbours that nothing tells apart on the path to `tip`.

    The `slack` pages before a window count as belonging to that window.
    """
    geometry, lower, resume = radix.geometry, tip, tip.end
    longest = _LONGEST_TOKENS // geometry.page_size
    while not lower.dead and (upper := lower.parent) is not None and upper.parent is not None:
        if upper.open_end or len(upper.children) > 1:
            resume = upper.end
        elif lower.end - upper.start <= longest and _alike(upper, lower, geometry.states):
            firsts = geometry.first_pages_to_resume(max(0, resume - slack))
            stamps = list(map(_stamp, upper.parts, lower.parts, firsts))
            if None not in stamps:
                radix.join(upper, lower, [stamp or 0 for stamp in stamps])
                continue
        lower = upper


def _alike(upper: Node, lower: Node, states: range) -> bool:
    # A state is valid only at the end of its node, so that end must stay.
    if states and any(upper.parts[c].resident for c in states):
        return False
    if not lower.parts[FULL].resident or _reported(upper) != _reported(lower):
        return False
    if upper.fetched != lower.fetched:
        return False
    return all(map(_treated_alike, upper.parts, lower.parts))


def _reported(node: Node) -> object:
    return node.notes and node.notes[0].tiers


def _treated_alike(top: Part, bottom: Part) -> bool:
    """Whether two neighbours are in no copy, write or claim, in the same tiers, and evicted alike.

    With equal locks in every component, no hold starts or ends between the two.
    """
    return (
        top.locks == bottom.locks
        and (top.device is None) == (bottom.device is None)
        and (top.host is None) == (bottom.host is None)
        and not (top.backup or top.restore or top.guard or top.claims)
        and not (bottom.backup or bottom.restore or bottom.guard or bottom.claims)
        and (_standing(top) == _standing(bottom) or not top.resident)
    )


def _standing(part: Part) -> object:
    return part.worth, part.cold > 0, part.kept and part.component == FULL and part.point


def _stamp(top: Part, bottom: Part, first: int) -> int | None:
    """Return the time of use for the joined part, or None if no one time is fair to both.

    `first` is the first page of the window that the next resume point after both parts needs.
    """
    if top.used == bottom.used or top.locks or not top.resident:
        return max(top.used, bottom.used)
    if top.component == FULL:
        return None
    if top.node.start >= first:  # Neither is of use without the other.
        return max(top.used, bottom.used)
    if bottom.node.end <= first:  # A later window has superseded both.
        return min(top.used, bottom.used)
    return None
