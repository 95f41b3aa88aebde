"""Recomputes the planner's records from first principles, and compares. It reads the whole tree."""

from __future__ import annotations

from collections import Counter
from itertools import pairwise

import numpy as np

from hiradix._base.errors import InvariantError
from hiradix._base.keys import TOKEN_BYTES
from hiradix._base.layout import FULL
from hiradix._base.plans.copies import Handles
from hiradix._planner.owners.own import OwnOwner
from hiradix._planner.owners.owner import Owner
from hiradix._planner.planner import Planner
from hiradix._planner.tree.node import Backup, Node, Part


def _require(condition: object, what: str, where: object = "") -> None:
    if not condition:
        raise InvariantError(f"{what} {where}".strip())


def check_planner(planner: Planner[Owner]) -> list[Node]:
    """Check the tree, its locks, the eviction order and the arena. Returns every node."""
    nodes = {node: None for root in planner.radix.roots.values() for node in root.subtree()}
    _require(not any(node.dead for node in nodes), "a dead node can be matched")
    for hold in planner.holds.taken:
        nodes.update(dict.fromkeys(hold.tip.ancestry()))
    body = [node for node in nodes if node.parent is not None]
    for node in body:
        _check_node(planner, node)
    _check_locks(planner, body)
    _check_order(planner, body)
    _check_arena(planner, body)
    return body


def check_own_pages(planner: Planner[OwnOwner]) -> None:
    """Run `check_planner`, and check that each device page has one owner and its translation."""
    running, backend = planner.owner.running, planner.owner.pages
    nodes = check_planner(planner)
    for request in running:
        for node in request.hold.tip.ancestry():
            ours = request.pages[node.start : node.end]
            _require(
                np.array_equal(ours, _pages(node.parts[FULL])), "a lease lost the pages of", node
            )
        for slots in request.states:
            if request.length and slots.source not in slots.own:
                part = request.hold.tip.parts[slots.component]
                held = part.locks and request.length == part.node.end * planner.geometry.page_size
                _require(held and [slots.source] == [*_pages(part)], "a lease lost its state")
    for c in planner.components:
        owned = [_pages(node.parts[c]) for node in nodes]
        for request in running:
            if c in planner.geometry.paged:
                owned.append(backend.translate(c, request.pages[request.end : request.ends[c]]))
            owned += [slots.handles() for slots in request.states if slots.component == c]
        withheld = [pages.tables[c] for step in planner.owner.withheld.values() for pages in step]
        capacity = backend.capacity(c)
        everything = np.sort(np.concatenate([*owned, *withheld, backend.free_lists[c].contents()]))
        _require(
            np.array_equal(everything, np.arange(1, capacity + 1)),
            "device pages are leaked or have two owners in component",
            c,
        )
        if c not in planner.geometry.windows:
            continue
        for node in nodes:
            if node.parts[c].device is not None:
                mapped = backend.translate(c, _pages(node.parts[FULL]))
                _require(
                    np.array_equal(mapped, _pages(node.parts[c])), "wrong translation at", node
                )
        table = backend.translate(c, np.arange(backend.capacity(FULL) + 1, dtype=np.int32))
        _require(
            np.count_nonzero(table) == sum(map(len, owned)),
            "a translation outlived its page in component",
            c,
        )


def _pages(part: Part) -> Handles:
    return np.empty(0, np.int32) if part.device is None else part.device


def _check_node(planner: Planner[Owner], node: Node) -> None:
    parent, pages, full = node.parent, node.end - node.start, node.parts[FULL]
    assert parent is not None
    _require(pages > 0 and parent.end == node.start, "a gap in the tree at", node)
    size = pages * planner.geometry.page_size * TOKEN_BYTES
    _require(len(node.tokens) == size, "wrong token count at", node)
    for part in node.parts:
        _require(part.device is None or len(part.device) == pages, "wrong device pages at", node)
        on_host = sum(extent.pages for extent in part.host or ())
        _require(not part.host or on_host == pages, "wrong host pages at", node)
        _require(part.device is None or full.device is not None, "SWA outlived its FULL at", node)
        _require(node.dead or not part.resident or full.resident, "a ghost has pages at", node)
        _require(not (node.dead and part.resident and not part.locks), "a leak at dead", node)
        for copy in (part.backup, part.restore):
            if copy is not None:
                _require(planner.copies.in_flight.get(copy.id) is copy, "a lost copy at", node)
                _require(part in copy.parts and part.host is not None, "a stray copy at", node)
        if part.guard is not None:
            guarded = planner.storage and part.guard in planner.storage.saves.guarded_bytes
            _require(guarded and part in part.guard.parts and part.host, "a stray guard at", node)
        for claim in part.claims:
            shares = planner.storage.fetches.shares if planner.storage else ()
            claimed = any(fetch.claim is claim for fetch in shares)
            _require(claimed and part in claim.parts, "a stray claim at", node)
        _require(part.restore is None or part.locks, "a restore's target is unlocked at", node)
    for c in planner.geometry.states:
        _require(pages == 1 or not node.parts[c].resident, "a state has several pages at", node)
    if node.dead:
        return
    _require(parent.children.get(node.label) is node, "a broken link to", node)
    live = sum(child.parts[FULL].resident for child in node.children.values())
    _require(node.live_children == live, "wrong count of live children at", node)
    if parent.parent is not None:
        above = parent.parts[FULL]
        _require(not full.resident or above.resident, "pages follow a ghost at", node)
        _require(full.device is None or above.device is not None, "a gap on the device at", node)
        in_order = above.cold >= full.cold > 0 or not (above.cold and full.kept)
        _require(in_order or full.device is None, "a parent will leave the device before", node)
        _require(
            above.worth >= full.worth or not full.resident, "a parent is worth less than", node
        )


def _check_locks(planner: Planner[Owner], nodes: list[Node]) -> None:
    expected = Counter(part for hold in planner.holds.taken for part in hold.parts())
    for node in nodes:
        for part in node.parts:
            _require(part.locks == expected[part], "locks differ from holds at", node)


def _check_order(planner: Planner[Owner], nodes: list[Node]) -> None:
    order = planner.radix.order
    queues = [*order.device, order.host, order.ghosts]

    def queued_now() -> list[object]:
        return [order.spare_host_bytes, *((q.weight, q.entries()) for q in queues)]

    before, parts = queued_now(), [part for node in nodes for part in node.parts]
    order.recompute(parts)
    queued = sum(bool(part.device_entry) + bool(part.host_entry) for part in parts)
    _require(queued_now() == before, "the eviction order is out of date")
    _require(queued == sum(len(q.entries()) for q in queues), "the eviction order has stray parts")


def _check_arena(planner: Planner[Owner], nodes: list[Node]) -> None:
    arena = planner.residency.arena
    extents = [e for node in nodes for part in node.parts for e in part.host or ()]
    backups = [copy for copy in planner.copies.in_flight.values() if isinstance(copy, Backup)]
    extents += [extent for backup in backups for extent in backup.abandoned]
    if (storage := planner.storage) is not None:
        extents += [extent for guard in storage.saves.guarded_bytes for extent in guard.abandoned]
        extents += [extent for ours in storage.fetches.reading.values() for extent in ours]
    ranges = sorted(
        [(range_.offset, range_.end) for e in extents for range_ in e.ranges] + arena.holes()
    )
    _require(all(a[1] <= b[0] for a, b in pairwise(ranges)), "host extents overlap")
    _require(sum(end - start for start, end in ranges) == arena.capacity, "host memory is leaked")
