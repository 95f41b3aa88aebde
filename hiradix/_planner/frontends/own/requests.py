"""Drives the planner for the library's requests and their steps, as a server would.

A request is matched and admitted. Each of its steps is prepared, checked and committed, and then
the request is released. Bad input is refused before an `operation` begins, so it changes nothing.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from hiradix._base.errors import (
    ClosedError,
    CopyError,
    HiradixError,
    InvalidArgumentError,
    RestartError,
)
from hiradix._base.keys import Key, Tokens, require_valid
from hiradix._base.layout import FULL
from hiradix._base.plans.copies import Handles
from hiradix._base.units import whole_number
from hiradix._planner.frontends.own.admission import Admission, Growth
from hiradix._planner.frontends.own.batch import Batch, LeasedRequest
from hiradix._planner.owners.own import OwnOwner, PageCopy
from hiradix._planner.owners.state_slots import SLOTS, StateSlots
from hiradix._planner.planner import Planner
from hiradix._planner.request import NotYet
from hiradix._planner.scope import operation
from hiradix._planner.tree.node import NO_HINTS, NOWHERE, Hints, Hold
from hiradix._planner.tree.radix import Lookup

_MOST_UNPUBLISHED = 128  # Small windows lower this, and large pages raise it: see `publish_every`.


class Requests:
    """The running requests of one cache, from their admission to their release."""

    def __init__(self, planner: Planner[OwnOwner]) -> None:
        self.planner, self.owner, self.pages = planner, planner.owner, planner.owner.pages
        self.geometry, self.scope = planner.geometry, planner.scope
        self._admission = Admission(planner)
        self.live: dict[LeasedRequest, None] = {}  # These are admitted and not released.
        self.ending: list[LeasedRequest] = []
        """Released requests whose pages are not free yet, because an open step may write them."""
        self.seal: Callable[[int, Key, int, Handles], None] | None = None
        """The canary's function, which tags pages before they enter the tree."""
        self.fatal: tuple[type[HiradixError], ...] = (CopyError, RestartError)
        """A request whose pages have one of these errors can take no more steps."""
        size = self.geometry.page_size
        windows = [c.window // 8 for c in self.geometry.components if c.window is not None]
        self.publish_every = max(1, min([_MOST_UNPUBLISHED, *windows]) // size) * size
        """Decoded tokens enter the tree this many at a time: a node for each would be slow."""

    def match(
        self, key: Key, chunk: int | None, hints: Hints = NO_HINTS, max_hit: int | None = None
    ) -> LeasedRequest:
        """Look the key up, and make a request for `admit`. It changes nothing."""
        if not (tokens := len(key.tokens)):
            raise InvalidArgumentError("the prompt is empty")
        found = checked_match(self.planner, key, max_hit)
        hit = found.hit * self.geometry.page_size
        chunk = tokens if chunk is None else whole_number(chunk, "chunk", 1)
        self._admission.require_fit(hit, tokens, chunk)
        if self.geometry.states:  # A chunk is cut short at each snapshot, which shifts the rest.
            snapshots = self.planner.retention.snapshots(tokens, found)
            stops = {hit, tokens, *(s.page * self.geometry.page_size for s in snapshots)}
            for start, end in pairwise(sorted(stops)):
                self._admission.require_fit(start, end, chunk)
        return LeasedRequest(key, found, hints, hit, chunk)

    def shortage(self, request: LeasedRequest, answer: int) -> NotYet | None:
        """Why `admit` would refuse the request, apart from copies, or None. It changes nothing."""
        if answer:
            self._admission.require_room_to_end(request.prompt_tokens + answer, request.chunk)
        extra = self._initial_pages(request)[1]
        return self._admission.for_request(request) or self.owner.shortage(request.found, extra)

    @operation
    def admit(self, request: LeasedRequest, resumed: LeasedRequest | None = None) -> NotYet | None:
        """Hold the hit, and reserve FULL pages for the prompt, SWA pages for its first chunk, and
        slots for its state. `resumed` is its earlier life, if it was preempted."""
        hit, (ends, extra) = request.length, self._initial_pages(request)
        if refusal := self._admission.for_request(request) or self.planner.restore(request, extra):
            return refusal
        request.name = object()
        if resumed is not None:
            request.name, resumed.name = resumed.name, None
        self.planner.admit(request, resumed is not None, None, request.name)
        # Only the canary, storage and the recorder read the hit's tokens again.
        reread = self.seal or self.planner.storage or self.planner.recorder
        request.key.own_tokens(0 if reread else hit)
        self.owner.begin(request, ends)
        self.live[request] = None
        self.owner.backups.top_up_reserve()
        return None

    def record_chunk(self, request: LeasedRequest) -> None:
        """Give a recorded trace the chunk size of its first request, if this is that request."""
        if (recorder := self.planner.recorder) and recorder.order == 1:
            recorder.setting["chunk"] = request.chunk

    def any_restoring(self, requests: Sequence[LeasedRequest]) -> bool:
        """Whether the restore of any of these requests is still in flight."""
        return any(request.hold.restore in self.planner.copies.in_flight for request in requests)

    def copies_before(self, requests: Sequence[LeasedRequest]) -> tuple[int, int]:
        """The ids of the restore and the backup that must end before the requests' pages are used.

        The id 0 stands for no copy.
        """
        copies, restore = self.planner.copies, 0
        if copies.in_flight:
            restore = max([request.hold.restore for request in requests], default=0)
        return restore, copies.fence

    def new_fork(self, request: LeasedRequest) -> LeasedRequest:
        """Make the second request that `fork` admits. It changes nothing."""
        self._require_usable(request)
        if request.batch is not None and request.batch.stale is None:
            raise InvalidArgumentError("the lease is in an open step: commit or cancel that first")
        fork = LeasedRequest(
            request.key, request.found, request.hold.hints, request.length, request.chunk
        )
        fork.prompt_tokens = request.prompt_tokens
        return fork

    @operation
    def fork(self, request: LeasedRequest, fork: LeasedRequest) -> list[PageCopy] | NotYet:
        """Admit the fork, and return the copies that the caller must make of unshared pages."""
        ends, extra = self._initial_pages(fork)
        if refusal := self._admission.for_request(fork) or self.owner.lack(extra):
            return refusal
        self._publish_pages(request)
        self.planner.fork(request, fork)
        self.owner.make_room(extra)
        self.owner.begin(fork, ends)
        self.live[fork] = None
        self.owner.backups.top_up_reserve()
        return self.owner.copies_for(request, fork)

    def prepare(self, batch: Batch) -> NotYet | None:
        """Open the step, and reserve pages for its tokens: all or nothing."""
        return self._open(batch, self._growth(batch))

    def step_shortage(self, batch: Batch) -> NotYet | None:
        """Why `prepare` would refuse the step, or None. It changes nothing."""
        return self._admission.for_step(self._growth(batch))

    def _growth(self, batch: Batch) -> Growth:
        """Check a step, and return those of its requests that need more pages."""
        if len(set(batch.requests)) < len(batch.requests):
            raise InvalidArgumentError("a lease appears twice in the batch")
        live, growing, offset = self.live, [], 0
        for request, start, count in zip(batch.requests, batch.starts, batch.counts, strict=True):
            if request not in live or request.hold.tip.error is not None:
                self._require_usable(request)
            if start < request.prompt_tokens or not count:
                request.require_next(batch.tokens[offset : offset + count])
            if start + count > request.room:
                self._admission.require_fit(start, start + count, count)
                growing.append((request, self.geometry.pages_for(start + count)))
            offset += count
        return growing

    def check_commit(
        self, batch: Batch, accepted: Sequence[int] | None, rewound: bool = False
    ) -> Sequence[int]:
        """Refuse a commit that cannot be made, or return how many tokens each request keeps."""
        batch.require_fresh()
        for request in batch.requests:
            if request.hold.tip.error is not None and not request.released:
                self._require_usable(request)
        taken = batch.counts if accepted is None else batch.check_accepted(accepted)
        if self.ending:
            taken = [0 if r.released else n for r, n in zip(batch.requests, taken, strict=True)]
        if (
            self.geometry.states
            and not rewound
            and any(0 < n < count for n, count in zip(taken, batch.counts, strict=True))
        ):
            raise InvalidArgumentError(
                "the step's states include tokens that were not accepted: write those after "
                "the accepted tokens to their targets, and commit with rewound=True"
            )
        return taken

    @operation
    def commit(self, batch: Batch, accepted: Sequence[int], tokens: Tokens | None = None) -> None:
        """Keep the first `accepted[i]` tokens of each request, and roll the rest back. `tokens` are
        those of the batch with their real ids."""
        batch.stale = "it has ended"
        if tokens is not None:
            batch.tokens = tokens
        if self.geometry.states:
            self._advance_states(batch, accepted)
        if accepted is batch.counts and len(batch.tokens) == len(batch.requests):
            self._commit_one_each(batch)
        else:
            self._commit_any(batch, accepted)
        if self.owner.backups.offers:
            self.owner.backups.back_up_offers()
        if self.ending:
            self.end_released()

    @operation
    def release(self, request: LeasedRequest, preempted: bool = False) -> None:
        """Cache what was committed and free the rest, as soon as no open step needs it."""
        request.released, request.preempted = True, preempted
        if (batch := request.batch) is not None and batch.all_released:
            batch.stale = batch.stale or "its leases were released"
        # Pages are withheld for the steps from before a restart. All are looked at, because a step
        # that was cut short as it opened is not the `batch` of all its requests.
        for step in [step for step in self.owner.withheld if step.all_released]:
            self.owner.stop_withholding(step)
        if request in self.live:
            del self.live[request]
            self.ending.append(request)
        self.end_released()

    @operation
    def end_released(self) -> None:
        """End the released requests that are in no open step, and free their pages."""
        for request in [r for r in self.ending if r.batch is None or r.batch.stale]:
            self._publish(request, last=True)
            self.planner.finish(request)
            self.owner.backups.back_up_offers()
            self.owner.end(request)
            self.planner.release(request)
            if request.preempted:
                self.planner.expect_again(request)
            else:
                self.planner.forget(request.name)
            self.ending.remove(request)

    def abandon(self, reason: str, error: HiradixError | None = None) -> None:
        """End every request and step without touching the records, which are being dropped."""
        for request in (*self.live, *self.ending):
            if request.batch is not None:
                request.batch.stale = request.batch.stale or reason
            if error is None:
                request.released = True
            else:
                request.hold = Hold(replace(NOWHERE, error=error), (), NO_HINTS)

    def take_over(self, old: Requests, error: RestartError) -> None:
        """Take the pools from `old`, whose records cannot be trusted, and fail its requests.

        A step that is open may yet write its new pages, so those are given to nobody else.
        """
        withheld = {batch: list(pages) for batch, pages in old.owner.withheld.items()}
        for request in (*old.live, *old.ending):
            if (batch := request.batch) is not None and batch.stale in (None, str(error)):
                first = request.length // self.geometry.page_size
                pages = old.owner.tables(request, first, min(request.ends))
                tables = [*pages.tables, *(slots.handles() for slots in request.states)]
                withheld.setdefault(batch, []).append(pages._replace(tables=tables))
        self.owner.withhold({b: pages for b, pages in withheld.items() if not b.all_released})
        old.abandon(str(error), error)

    def _require_usable(self, request: LeasedRequest) -> None:
        if request.released:
            raise ClosedError("the lease was released")
        error = request.hold.tip.error
        if request not in self.live and not isinstance(error, RestartError):
            raise InvalidArgumentError("the lease belongs to another cache")
        if isinstance(error, self.fatal):
            raise error.with_traceback(None)

    @operation
    def _open(self, batch: Batch, growing: Growth) -> NotYet | None:
        if growing and (refusal := self._admission.grow(growing)):
            return refusal
        for request in batch.requests:
            if request.batch is not None:
                request.batch.stale = "one of its leases is in a newer step"
            request.batch = batch
        return None

    def _advance_states(self, batch: Batch, accepted: Sequence[int]) -> None:
        """Make each request go on from its new state, which may be cached if it ends a page."""
        for request, taken in zip(batch.requests, accepted, strict=True):
            page, within = divmod(request.length + taken, self.geometry.page_size)
            for slots in request.states if taken else ():
                slots.advance(0 if within else page)

    def _commit_one_each(self, batch: Batch) -> None:
        """Commit one token for each request, as most steps do."""
        publish_every = self.publish_every
        for request, token in zip(batch.requests, batch.tokens.tolist(), strict=True):
            request.length = end = request.length + 1
            request.batch = None
            if end <= request.prompt_tokens:
                self._publish(request)
            else:
                request.generated.append(token)
                if not end % publish_every:
                    self._publish(request)

    def _commit_any(self, batch: Batch, accepted: Sequence[int]) -> None:
        # A list is faster to slice, but converting the long chunks of a prefill would be slow.
        short = len(batch.tokens) <= _MOST_UNPUBLISHED * len(batch.requests)
        tokens = batch.tokens.tolist() if short else batch.tokens
        publish_every, offset = self.publish_every, 0
        for request, count, taken in zip(batch.requests, batch.counts, accepted, strict=True):
            start, prompt = request.length, request.prompt_tokens
            request.length = end = start + taken
            request.batch = None
            if taken < count:
                self.owner.shrink(request, max(end, prompt), end)
            if end > prompt:
                request.generated.extend(tokens[offset + max(0, prompt - start) : offset + taken])
            if taken and (start < prompt or start // publish_every < end // publish_every):
                self._publish(request)
            offset += count

    def _initial_pages(self, request: LeasedRequest) -> tuple[list[int], list[int]]:
        """By component, where a new request's pages end, and how many it must allocate."""
        geometry, start = self.geometry, request.length
        tokens = max(start, request.prompt_tokens)
        ends = [geometry.pages_for(min(tokens, start + request.chunk))] * len(geometry.paged)
        ends[FULL] = geometry.pages_for(tokens)
        shared = start // geometry.page_size
        return ends, [end - shared for end in ends] + [SLOTS] * len(geometry.states)

    def _publish(self, request: LeasedRequest, *, last: bool = False) -> None:
        """Give the tree the request's pages and states. `last` says that it is ending."""
        # Pages come first, so that the request's previous state can make room for the new one.
        self._publish_pages(request)
        for slots in request.states:
            # Of an answer's states, only the last is of use.
            if slots.saved and (last or request.length <= request.prompt_tokens):
                self._snapshot(request, slots, replace_slot=not last)

    def _publish_pages(self, request: LeasedRequest) -> None:
        """Put the computed whole pages in the tree, and unlock SWA pages behind the window."""
        if request.generated:
            request.key.extend(request.generated)
            request.generated.clear()
        start, end = request.end, request.length // self.geometry.page_size
        if end > start:
            pages = self.owner.tables(request, start, end)
            if self.seal is not None:
                for c, handles in enumerate(pages.tables):
                    self.seal(c, request.key, start, handles)
            self.planner.publish(request, pages)
            request.hold.full_pages(start, out=request.pages[start:end])
        self.planner.slide(request, request.length)

    def _snapshot(self, request: LeasedRequest, slots: StateSlots, *, replace_slot: bool) -> None:
        """Give the tree the slot that has the request's state at the end of a page. A request that
        goes on must `replace_slot` with a new one, and keeps the slot if there is none."""
        c, slot = slots.component, np.array([slots.saved], np.int32)
        if replace_slot and not self.owner.available(c):
            return
        if self.seal is not None:
            self.seal(c, request.key, slots.saved_page - 1, slot)
        if replace_slot:  # Evict first, or the tree might evict the state that it was just given.
            self.owner.evict(c, 1 - self.pages.free_pages(c))
        if self.planner.snapshot(request, slots.saved_page, c, slot):
            slots.own.remove(slots.saved)
            slots.own += self.pages.allocate(c, int(replace_slot)).tolist()
        slots.saved = 0


def checked_match(planner: Planner[OwnOwner], key: Key, max_hit: int | None) -> Lookup:
    """Look up a key whose tokens have not been checked yet, and refuse negative ones."""
    if max_hit is not None:
        max_hit = min(whole_number(max_hit, "max_hit"), max(len(key.tokens) - 1, 0))
    found = planner.match(key, max_hit)
    # The tokens that match the tree's were checked when they entered it.
    require_valid(key.tokens, found.seen * planner.geometry.page_size)
    return found
