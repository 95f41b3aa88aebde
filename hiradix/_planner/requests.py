"""A request's life over pages that hiradix allocates: acquire, prepare, commit, release."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from hiradix._errors import (
    ClosedError,
    CopyError,
    HiradixError,
    InvalidArgumentError,
    NeverFitsError,
    StaleStepError,
)
from hiradix._keys import Key, Tokens
from hiradix._layout import FULL
from hiradix._planner.planner import Planner, full_pages
from hiradix._plans import Handles
from hiradix._stats import Match
from hiradix._store.pages import OwnPages
from hiradix._tree.node import NO_HINTS, Hints, Hold
from hiradix._units import whole_number

_MAX_STRIDE = 128
_USUAL_ANSWER = 1024


@dataclass(eq=False, slots=True)
class Request:
    """`pages` are FULL pages. Its SWA pages are found through the translation.

    0 ......... hold.tip.end ........... length ............ ends[component]
    | the tree's, locked    | its own, computed | its own, reserved
    """

    key: Key
    hold: Hold
    match: Match
    prompt_length: int
    length: int
    pages: Handles
    ends: list[int]
    row: memoryview
    """The reserved part of `pages`. Joining these is the fastest way to a batch's table."""
    room: int = 0
    """The tokens for which every component has a page."""
    generated: list[int] = field(default_factory=list)
    """Committed tokens that `key` does not have yet."""
    backed_up: int = 0
    """The pages before this one have been offered to the host."""
    batch: Batch | None = None


@dataclass(eq=False, slots=True)
class Batch:
    """A step as the planner sees it. `tokens` has `counts[i]` tokens for `requests[i]`."""

    requests: Sequence[Request]
    tokens: Tokens
    counts: Sequence[int]
    starts: list[int]
    stale: str | None = None

    def require_fresh(self) -> None:
        if self.stale is not None:
            raise StaleStepError(f"this step cannot be used: {self.stale}")


Seal = Callable[[int, Key, int, Handles], None]
"""Is shown a component's pages of a key, from a position, before they enter the tree."""


class Requests:
    def __init__(self, planner: Planner, pages: OwnPages) -> None:
        self.planner, self.pages, self.layout = planner, pages, planner.layout
        self.live: dict[Request, None] = {}
        self.seal: Seal | None = None
        self.fatal: tuple[type[HiradixError], ...] = (CopyError,)
        size = self.layout.page_size
        windows = [c.window // 8 for c in self.layout.components if c.window is not None]
        self.stride = max(1, min([_MAX_STRIDE, *windows]) // size) * size
        """Decoded tokens enter the tree this many at a time: a node for each would be slow."""

    def acquire(self, key: Key, chunk: int | None, hints: Hints = NO_HINTS) -> Request:
        """Reserve the hit, FULL pages for the prompt, and SWA pages for its first chunk."""
        layout, planner, tokens = self.layout, self.planner, len(key.tokens)
        if not tokens:
            raise InvalidArgumentError("the prompt is empty")
        found = planner.lookup(key)
        hit = found.hit * layout.page_size
        chunk = tokens if chunk is None else whole_number(chunk, "chunk", 1)
        self._require_fit([self._peak(c, hit, tokens, chunk) for c in planner.components], chunk)
        ends = [layout.pages_for(min(tokens, hit + chunk))] * len(layout.components)
        ends[FULL] = layout.pages_for(tokens)
        hold = planner.acquire(key, found, [end - found.hit for end in ends], hints)
        planner.admit(hold, tokens, found)
        key.own_tokens(hit if self.seal is None else 0)  # Only the canary reads the hit again.

        pages = np.empty(ends[FULL] + layout.pages_for(_USUAL_ANSWER), np.int32)
        full_pages(hold.tip, out=pages[: found.hit])
        match = Match(hit, found.device_hit * layout.page_size)
        request = Request(key, hold, match, tokens, hit, pages, [found.hit] * len(ends), pages.data)
        request.backed_up = found.hit
        self._grow(request, ends)
        self.live[request] = None
        planner.top_up_reserve()
        return request

    def prepare(self, requests: Sequence[Request], tokens: Tokens, counts: Sequence[int]) -> Batch:
        """Reserve pages for `counts[i]` more tokens of each request: all or nothing."""
        if len(set(requests)) < len(requests):
            raise InvalidArgumentError("a lease appears twice in the batch")
        starts = [request.length for request in requests]
        live, growing, offset = self.live, [], 0
        for request, count in zip(requests, counts, strict=True):
            start = request.length
            if request not in live or request.hold.tip.error is not None:
                self.require_usable(request)
            if start < request.prompt_length or not count:
                self._check_tokens(request, tokens[offset : offset + count])
            if start + count > request.room:
                end = self.layout.pages_for(start + count)
                self._require_fit([end - first for first in request.hold.starts], count)
                growing.append((request, end))
            offset += count
        if growing:
            self._grow_all(growing)
        batch = Batch(requests, tokens, counts, starts)
        for request in requests:
            if request.batch is not None:
                request.batch.stale = "one of its leases is in a newer step"
            request.batch = batch
        return batch

    def check_commit(self, batch: Batch, accepted: Sequence[int] | None) -> Sequence[int]:
        """How many tokens each request may commit."""
        batch.require_fresh()
        for request in batch.requests:
            if request.hold.tip.error is not None:
                self.require_usable(request)
        return batch.counts if accepted is None else _check_accepted(accepted, batch.counts)

    def commit(self, batch: Batch, accepted: Sequence[int]) -> None:
        """Keep the first `accepted[i]` tokens of each request, and roll the rest back."""
        batch.stale = "it has ended"
        stride, offset = self.stride, 0
        if accepted is batch.counts and len(batch.tokens) == len(batch.requests):
            self._commit_one_each(batch)
            return
        # One conversion for a whole decode batch, and none for the long chunks of a prefill.
        short = len(batch.tokens) <= _MAX_STRIDE * len(batch.requests)
        tokens = batch.tokens.tolist() if short else batch.tokens
        for request, count, taken in zip(batch.requests, batch.counts, accepted, strict=True):
            start, prompt = request.length, request.prompt_length
            request.length = end = start + taken
            request.batch = None
            if taken < count:
                self._shrink(request, max(end, prompt), end)
            if start >= prompt:
                request.generated.extend(tokens[offset : offset + taken])
                if start // stride < end // stride:
                    self._publish(request)
            elif taken:
                request.generated.extend(tokens[offset + prompt - start : offset + taken])
                self._prefilled(request)
            offset += count

    def release(self, request: Request) -> None:
        """Cache what was committed and free the rest. A second release changes nothing."""
        if request not in self.live:
            return
        if request.batch is not None:
            request.batch.stale = "one of its leases was released"
        self._publish(request)
        self.planner.finish(request.hold)
        self._back_up(request)
        cached = request.hold.tip.end * self.layout.page_size
        self._shrink(request, cached, cached)
        self.planner.release(request.hold)
        if self.seal is None:  # The canary's pending checks refer to nodes.
            self.planner.radix.join_slivers(request.hold.tip)
        del self.live[request]

    def require_usable(self, request: Request) -> None:
        if request.hold.released:
            raise ClosedError("the lease was released")
        if request not in self.live:
            raise InvalidArgumentError("the lease belongs to another cache")
        if isinstance(error := request.hold.tip.error, self.fatal):
            raise error.with_traceback(None)

    def _commit_one_each(self, batch: Batch) -> None:
        """`commit` for a plain decode step, which is most steps."""
        stride = self.stride
        for request, token in zip(batch.requests, batch.tokens.tolist(), strict=True):
            request.length = end = request.length + 1
            request.batch = None
            if end <= request.prompt_length:
                self._prefilled(request)
            else:
                request.generated.append(token)
                if not end % stride:
                    self._publish(request)

    def _prefilled(self, request: Request) -> None:
        self._publish(request)
        if request.length < request.prompt_length:
            self.planner.checkpoint(request.hold)
        self._back_up(request)

    def _check_tokens(self, request: Request, tokens: Tokens) -> None:
        if not len(tokens):
            raise InvalidArgumentError("each lease in a batch needs at least one token")
        start = request.length
        expected = request.key.tokens[start : min(request.prompt_length, start + len(tokens))]
        if not (expected == tokens[: len(expected)]).all():
            raise InvalidArgumentError(
                f"the lease has {start} tokens, so the step must go on with prompt[{start}:]"
            )

    def _peak(self, component: int, start: int, end: int, chunk: int) -> int:
        """The most pages held at once, going from token `start` to `end` in chunks.

        Where the pool is ample, a cheaper upper bound.
        """
        layout = self.layout
        bound = layout.pages_for(end) - layout.first_page(component, start)
        if bound <= self.pages.capacity(component):
            return bound
        # Alignments repeat every `page_size` chunks, and later chunks hold no fewer pages.
        return max(
            layout.pages_for(min(first + chunk, end)) - layout.first_page(component, first)
            for first in range(start, end, chunk)[-layout.page_size - 1 :]
        )

    def _require_fit(self, pages: Sequence[int], chunk: int) -> None:
        for c, component in enumerate(self.layout.components):
            if pages[c] > (capacity := self.pages.capacity(c)):
                smaller = c != FULL and chunk > self.layout.page_size
                raise NeverFitsError(
                    f"the request needs {pages[c]} {component.name!r} pages at once, and the "
                    f"device pool has {capacity}" + (": use a smaller chunk" if smaller else "")
                )

    def _grow_all(self, growing: Sequence[tuple[Request, int]]) -> None:
        components = self.planner.components
        self.planner.make_room(
            [sum([max(0, end - request.ends[c]) for request, end in growing]) for c in components]
        )
        for request, end in growing:
            self._grow(request, [end] * len(components))
        self.planner.top_up_reserve()

    def _grow(self, request: Request, ends: Sequence[int]) -> None:
        if ends[FULL] > len(request.pages):
            old, request.pages = request.pages, np.empty(2 * ends[FULL], np.int32)
            request.pages[: len(old)] = old
        for c, end in enumerate(ends):
            if end > (start := request.ends[c]):
                handles = self.pages.allocate(c, end - start)
                if c == FULL:
                    request.pages[start:end] = handles
                else:
                    self.pages.link(c, request.pages[start:end], handles)
                request.ends[c] = end
        self._resized(request)

    def _shrink(self, request: Request, full_tokens: int, swa_tokens: int) -> None:
        for c in reversed(self.planner.components):
            end = self.layout.pages_for(full_tokens if c == FULL else swa_tokens)
            if end < request.ends[c]:
                full = request.pages[end : request.ends[c]]
                handles = self.pages.translate(c, full)
                if c != FULL:
                    self.pages.unlink(c, full)
                self.pages.free(c, handles)
                request.ends[c] = end
        self._resized(request)

    def _resized(self, request: Request) -> None:
        request.room = min(request.ends) * self.layout.page_size
        request.row = request.pages.data[: request.ends[FULL]]

    def _publish(self, request: Request) -> None:
        """Put the computed whole pages in the tree, and unlock SWA pages behind the window."""
        hold, size = request.hold, self.layout.page_size
        if request.generated:
            request.key.extend(request.generated)
            request.generated.clear()
        start, end = hold.tip.end, request.length // size
        if end > start:
            own = [
                self.pages.translate(c, request.pages[start:end]) for c in self.planner.components
            ]
            if self.seal is not None:
                for c, handles in enumerate(own):
                    self.seal(c, request.key, start, handles)
            request.pages[start:end] = self.planner.insert(hold, request.key, own)
        self.planner.slide(hold, self.layout.first_pages(request.length))

    def _back_up(self, request: Request) -> None:
        self.planner.back_up_early(request.hold, request.backed_up)
        request.backed_up = request.hold.tip.end


def _check_accepted(accepted: Sequence[int], counts: Sequence[int]) -> list[int]:
    if not hasattr(accepted, "__len__") or len(accepted) != len(counts):
        raise InvalidArgumentError(f"accepted must have one count for each of {len(counts)} leases")
    numbers = [whole_number(taken, "an accepted count") for taken in accepted]
    for taken, count in zip(numbers, counts, strict=True):
        if taken > count:
            raise InvalidArgumentError(f"{taken} tokens were accepted of a lease's {count}")
    return numbers
