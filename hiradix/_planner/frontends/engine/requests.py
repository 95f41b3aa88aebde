"""A request's life under a scheduler that allocates, evicts and retracts. Read this first.

    expect ─▶ match ─▶ (restore) ─▶ lock ─▶ admit, verify ─▶ checkpoint ─▶ unlock ─▶ end
                ▲                             ▲  each chunk of the prompt  │    │
                │                             └────────────────────────────┘    │
                └────────────────────────── retracted ──────────────────────────┘

Counts are in tokens, unless a name says pages. They include the tokens that a key looks ahead.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from hiradix._base.errors import CopyError, Violation
from hiradix._base.keys import Key, Namespace
from hiradix._base.layout import FULL
from hiradix._planner.frontends.engine.needs import DeviceCalls, Poller, SnapshotSlots
from hiradix._planner.frontends.engine.states import EngineStates
from hiradix._planner.frontends.engine.storage import EngineStorage
from hiradix._planner.request import Request
from hiradix._planner.tree.node import NO_HINTS, Hints


class EngineRequests:
    """The front end of the owner `engine`. A model without recurrent state needs no `slots`.

    It calls `stop` when a running request has read pages that a failed copy never wrote.
    """

    def __init__(
        self,
        runtime: Poller,
        device: DeviceCalls,
        slots: SnapshotSlots | None,
        stop: Callable[[CopyError], None],
    ) -> None:
        self._runtime, self._device, self._stop = runtime, device, stop
        self._planner = planner = runtime.planner
        self._owner, self._size = planner.owner, planner.geometry.page_size
        self.states = EngineStates(planner, device, slots) if slots else None
        self.storage = EngineStorage(runtime)
        self.back_up = self._owner.back_up
        """Starts the backups that are due. The scheduler calls it twice on every step."""
        self.last_restore = 0
        """The next forward must follow this restore, and so all earlier ones."""
        self.changed = False
        """Whether the metrics may have changed. Whoever publishes them clears it."""
        self._fence = self._failed_copies = 0
        planner.scope.on_exit.append(self._follow_fence)

    def expect(self, key: Key) -> None:
        """Keep a waiting request's hit from being evicted first."""
        self._planner.expect(key)

    def match(self, key: Key, most: int, hints: Hints = NO_HINTS) -> Request:
        """A new record of a request, with its hit. That lasts until something is evicted."""
        tokens = 0 if self.storage.weights_are_changing else max(0, most - key.lookahead)
        if self.storage.deletions.bars_storage(key):
            hints = hints._replace(store=False)
        return Request(key, self._planner.match(key, tokens), hints)

    def restore_pages(self, request: Request, component: int) -> int:
        """The most pages that a restore takes from what is available while the request is held."""
        hit = request.found.hit
        first = self._planner.geometry.first_page(component, hit * self._size)
        return hit - max(first, request.end)

    def restore(self, request: Request) -> bool:
        """Start to bring the hit to the device, if there is room. Only the copy then holds its
        pages, so the scheduler must lock the request before the next poll."""
        self._planner.hold(request)
        while (refusal := self._planner.restore(request)) and refusal.copies:
            self.poll(wait=True)  # This is rare: its pages left the device moments ago.
        self.last_restore = max(self.last_restore, request.hold.restore)
        self._planner.release(request)
        return not refusal

    def lock(self, request: Request, runs: bool = False) -> bool:
        """Keep the request's device pages until `unlock`. A miss is locked only once it `runs`."""
        if locks := runs or request.end > 0:
            self._planner.hold(request)
        return locks

    def unlock(self, request: Request) -> None:
        self._planner.release(request)

    def evict(self, amounts: Sequence[int]) -> None:
        """Free so many more tokens, or states, of each component, or else all that can go."""
        self._owner.evict_tokens(amounts)
        self.changed = True

    def missing_slots(self, component: int, slots: int) -> int:
        """How many states must be evicted before the scheduler can allocate so many slots."""
        # SGLang admits without counting state slots, so wait for the copies that hold some.
        if self._owner.available(component) < slots:
            self.poll(wait=True)
        return max(0, slots - self._owner.pages.free_pages(component))

    def admit(
        self, request: Request, name: Hashable, attempt: Hashable, again: bool, outdated: bool
    ) -> list[Any]:
        """A chunk of the locked request is about to run. It comes `again` after a retraction.

        For the first chunk after a hit, returns the slots of the states that it starts from.
        All lives of a request have one `name`, and `attempt` is what storage knows it by.
        It is `outdated` if the server already had it when its tenant was deleted.
        """
        first = not request.admitted
        sources = self.states.sources(request) if self.states and first and request.end else []
        self.storage.leave(attempt)
        self._planner.admit(request, again, name=name)
        if first and outdated:  # It now counts as running, so nothing that it computes is kept.
            self._planner.flush(Namespace(request.key.root[0]))
        self.changed = True
        return sources

    def verify(self, request: Request, row: Any, sources: Sequence[Any]) -> None:
        """Have the canary check what the admitted chunk reads of the tree, once its row is set."""
        if self._device.verifies and request.hold.tip.error is None:
            self._device.check(row, request, sources, self.last_restore)

    def after_prefill(self) -> None:
        """Take in a prefill's verdicts and failed copies, before its tokens are sent."""
        if self._device.verifies or self._planner.copies_in_flight:
            self.poll()

    def checkpoint(
        self,
        request: Request,
        row: Any,
        tokens: Sequence[int],
        computed: int,
        freed: Sequence[int],
        finished: bool,
    ) -> None:
        """Give the tree the whole pages and the last snapshot of the first `computed` tokens.

        In each window, the request has `freed` its own pages of so many tokens.
        """
        key, size = request.key, self._size
        ahead = key.lookahead  # The last position's draft KV waits for the token after it.
        start, end, snapshot = request.end, (min(computed, len(tokens)) - ahead) // size, 0
        if self.states:  # At the end of a chunk, the draft has had the prompt's next token.
            most = min(computed, len(tokens) - ahead)
            snapshot = self.states.last_snapshot(request, row, most, finished)
            end = max(end, snapshot)
        if end > start:
            key.extend(tokens[len(key.tokens) + ahead : end * size + ahead])
            starts = [start, *[min(end, max(start, gone // size)) for gone in freed]]
            self._planner.publish(request, own := self._device.take(row, key, starts, end))
            self._device.share(row, own, request.hold.full_pages(start))
        # A finished request slides too, so that what lies behind its window counts as older.
        self._planner.slide(request, computed - ahead)
        if self.states and snapshot:
            self.states.donate(request, row, snapshot, finished)
        if finished:
            self._planner.finish(request)
        self.changed = True

    def slide(self, request: Request, position: int) -> None:
        """Unlock the SWA pages and the states that a decode at this position does not read."""
        self._planner.slide(request, position)

    def end(self, name: Hashable, finished: bool) -> None:
        """The scheduler has freed a request's pages. Unless it has finished, it was retracted."""
        if finished:
            self._planner.forget(name)
        self.changed = True

    def abort(self, name: Hashable, attempt: Hashable) -> None:
        """A request has left the queue, in which it may have been since a retraction."""
        self.storage.leave(attempt)
        self._planner.forget(name)

    def poll(self, *, wait: bool = False, checks: bool = False) -> list[Violation]:
        """Take in what has ended on all ranks, after a `wait` for all of it or for the `checks`."""
        stats, copies = self._planner.stats, self._planner.copies_in_flight
        errors, in_flight, free = stats.storage_errors, len(copies), self._free()
        found = self._runtime.poll(copies=wait, checks=wait or checks)
        self.changed |= bool(found) or len(copies) < in_flight or stats.storage_errors > errors
        self.changed |= self._free() != free  # Pages expire in a poll.
        if stats.failed_copies > self._failed_copies:
            self._failed_copies = stats.failed_copies
            for hold in self._planner.holds.taken:
                if isinstance(hold.tip.error, CopyError):
                    self._stop(hold.tip.error)
        return found

    def reset(self) -> None:
        """Empty both tiers and drop every lock. The server may then clear its allocators."""
        self._planner.flush()
        self.poll(wait=True)
        self._planner.release_all()

    def _free(self) -> tuple[int, int]:
        return self._owner.pages.free_pages(FULL), self._planner.residency.arena.free

    def _follow_fence(self) -> None:
        """An operation may have freed pages. Whatever writes them next must follow their backup."""
        if (fence := self._planner.fence) > self._fence:
            self._fence = fence
            self._device.after_backup(fence)
