"""What the machine reads of the planner's records and events, under every owner."""

from __future__ import annotations

import mmap
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from itertools import product
from typing import Any
from unittest import mock

import numpy as np
from numpy.typing import NDArray

from hiradix._base.keys import Key, Namespace
from hiradix._base.plans.copies import ALIGN, PLANES, ArenaShape, Extent, Handles
from hiradix._base.stats import Capacity, Stats
from hiradix._library.cache import PrefixCache, context_of
from hiradix._library.lease import Lease, request_of
from hiradix._library.step.step import Step, contents_of
from hiradix._planner.invariants import check_planner
from hiradix._planner.owners.owner import Owner
from hiradix._planner.planner import Planner
from hiradix._planner.probe import PlannerProbe
from hiradix._planner.tree.node import Hold, Node
from hiradix.testing._oracle import ABSENT, HELD, ON_DEVICE, ON_HOST, require, require_equal
from hiradix.testing._setups import Setup
from hiradix.testing._testbed import Testbed


class EventFollower:
    """A router that knows a cache only by its events.

    It counts each page by tier, because pages that differ only in media have the same hash.
    """

    def __init__(self, planner: Planner[Owner]) -> None:
        self._probe, self._size = PlannerProbe(planner), planner.layout.page_size
        self._placement = planner.watch_placement(self._hashes)
        self._pages: Counter[tuple[str, str]] = Counter()

    def clear(self) -> None:
        """Forget all pages, after a flush that is reported as a whole."""
        self._placement.forget()
        self._pages.clear()

    def audit(self) -> None:
        """Take in the events. They must add up to the FULL pages that the tree has."""
        for present, tier, root, node, hashes, parent in self._placement.drain():
            if present:
                require_equal(hashes, self._hashes(root, node, parent), "events", "the hashes")
                known = not parent or self._pages["device", parent] + self._pages["host", parent]
                require(known, "events", "pages came before their parent")
            for page in hashes:
                self._pages[tier, page] += 1 if present else -1
                require(self._pages[tier, page] >= 0, "events", "a page left that had never come")
        expected: Counter[tuple[str, str]] = Counter()
        for label, top in self._probe.roots.items():
            last: dict[object, str] = {}
            for node in list(top.subtree())[1:]:
                hashes, full = self._hashes(label, node, last.get(node.parent)), node.parts[0]
                last[node] = hashes[-1]
                for name, pages in (("device", full.device), ("host", full.host)):
                    expected.update((name, page) for page in hashes if pages is not None)
        self._pages = +self._pages
        require_equal(self._pages, expected, "events", "the pages that a router knows of")

    def _hashes(self, root: Hashable, node: Node, prior: str | None) -> list[str]:
        tokens, width, hashes = node.tokens, 8 * self._size, []
        for at in range(0, len(tokens), width):
            hashes.append(prior := str(hash((prior or repr(root), tokens[at : at + width]))))
        return hashes


class Internals:
    """Reads a planner's records. A server's cache extends it, with `PrefixCache`'s method names."""

    def __init__(self, planner: Planner[Owner], beds: Sequence[Testbed]) -> None:
        self._planner, self.live_stats = planner, planner.stats
        self.probe, self.router = PlannerProbe(planner), EventFollower(planner)
        self.set_ttl, self.pass_time = planner.set_ttl, planner.pass_time
        if beds[0].setup.eager:
            self.probe.learn_at_once()

        def poison(extent: Extent) -> None:
            for bed, range_ in product(beds, extent.ranges):
                bed.poison_host(range_)

        self.probe.before_host_release(poison)

    def in_operation(self) -> bool:
        return self._planner.in_operation

    def capacity(self) -> Capacity:
        return self._planner.capacity()

    def stats(self) -> Stats:
        return replace(self.live_stats)

    def check(self) -> None:
        check_planner(self._planner)

    def evict_host(self, size: int | None = None) -> None:
        self._planner.evict_host(self.capacity().host.total if size is None else size)

    def announce(self, prompt: list[int], namespace: Namespace) -> None:
        self._planner.expect(self._key(prompt, namespace))

    def tiers(self, tokens: Sequence[int], namespace: Namespace) -> list[str]:
        """Return where each component has each page of `tokens`, without using the tree's code."""
        layout = self._planner.layout
        size = layout.page_size
        data, width = np.array(tokens, np.int64).tobytes(), 8 * size

        def has(node: Any, page: int) -> bool:
            at = (page - node.start) * width
            if node.tokens[at : at + width] != data[page * width : (page + 1) * width]:
                return False
            return not (node.media or namespace.media) or (
                [m for m in node.media if m.position // size == page]
                == [m for m in namespace.media if m.position // size == page]
            )

        letters, page = [""] * len(layout.components), 0
        node = self.probe.roots.get(self._root_of(namespace))
        while node is not None and page == node.end:
            node = next((child for child in node.children.values() if has(child, page)), None)
            if node is not None:
                while page < node.end and has(node, page):
                    page += 1
                for c, part in enumerate(node.parts):
                    off_device = ABSENT if part.host is None else ON_HOST
                    on_device = HELD if part.locks else ON_DEVICE
                    letter = off_device if part.device is None else on_device
                    letters[c] += letter * (page - node.start)
        return letters

    def _key(self, prompt: list[int], namespace: Namespace) -> Key:
        return Key(np.array(prompt, np.int64), namespace)

    def _root_of(self, namespace: Namespace) -> tuple[object, ...]:
        return namespace.salt, namespace.adapter


class OwnInternals(Internals):
    """The records of a `PrefixCache`, until it restarts."""

    def __init__(self, cache: PrefixCache, bed: Testbed) -> None:
        context = context_of(cache)
        requests = context.requests
        super().__init__(requests.planner, [bed])
        self.in_call, self.leases = context.in_call, requests.live
        self._runtime: Any = context.runtime
        self._owner, self._pages = requests.owner, requests.pages
        free = self._pages.free

        def note_and_free(component: int, handles: Handles) -> None:
            bed.freed[component].update(handles.tolist())
            free(component, handles)

        self._pages.free = note_and_free  # type: ignore[method-assign]
        bed.free_pages = lambda component: self._pages.free_lists[component].contents().tolist()

    def is_released(self, lease: Lease) -> bool:
        return request_of(lease).released

    def order_of_lease(self, lease: Lease) -> int | None:
        """Return the number that the lease's request has in the recorded trace."""
        return self.probe.order_of(request_of(lease).name or object())  # None names the newest.

    def targets(self, step: Step) -> list[NDArray[Any]]:
        """Return by component the pages that the step writes, even if it is stale."""
        batch, host = contents_of(step)
        size, states = self._planner.layout.page_size, [r.states for r in batch.requests]
        pages = [slots[slots >= 0] // size for slots in host.slots]
        return pages + [np.array([s.target for s in ours]) for ours in zip(*states, strict=True)]

    def tables(self, lease: Lease) -> list[list[int]]:
        """Return by component the lease's pages, from position 0 to the last that is reserved."""
        request = request_of(lease)
        ends = enumerate(request.ends if request in self._owner.running else ())
        return [self._pages.translate(c, request.pages[:end]).tolist() for c, end in ends]

    def holders(self, component: int) -> Counter[int]:
        """Return how many requests and restores lock each page."""
        return Counter(_pages_of(self.probe.holds, component))

    def pinned(self, component: int) -> set[int]:
        """Return the pages that a restore holds, or that a step from before a restart may write."""
        held = _pages_of(self.probe.restore_holds, component)
        withheld = [pages for step in self._owner.withheld.values() for pages in step]
        return set(held).union(*(pages.tables[component].tolist() for pages in withheld))

    def after_waits(self, call: Callable[[], None]) -> AbstractContextManager[object]:
        """Within this block, `call` runs whenever the cache has waited for its copies."""
        poll = self._runtime.poll

        def watched(**waits: bool) -> object:
            found = poll(**waits)
            if waits.get("copies"):
                call()
            return found

        return mock.patch.object(self._runtime, "poll", watched)


def _pages_of(holds: Iterable[Hold], component: int) -> Iterator[int]:
    for hold in holds:
        for part in hold.parts():
            if part.component == component and part.device is not None:
                yield from part.device.tolist()


def small_chunks(setup: Setup) -> AbstractContextManager[object]:
    """Within this block a new arena has the setup's chunks. Two usual ones would take gigabytes."""
    # Chunks are pinned one by one, so they must not share a memory page.
    unit = ALIGN if setup.device == "cpu" else mmap.PAGESIZE // PLANES
    plane = -(-setup.host_bytes * (1 + setup.identical) // (setup.chunks * PLANES * unit)) * unit
    patch = mock.patch.object(ArenaShape, "for_budget", lambda _: ArenaShape(setup.chunks, plane))
    return patch if setup.chunks > 1 and plane else nullcontext()
