"""Lets a small host hold what an engine's own device cache does not.

A host that saves all that is computed holds the same pages as that cache, and adds no hits unless
it is larger. So the pages of a request that has ended are lent: they are the first to leave the
host. Shortly before the engine evicts them, they are reclaimed and saved again.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from hiradix._base.layout import FULL
from hiradix._planner.owners.host_only import HostOnlyOwner
from hiradix._planner.planner import Planner
from hiradix._planner.request import Request
from hiradix._planner.scope import operation
from hiradix._planner.tree.node import DUPLICATE, Part

Lender = TypeVar("Lender")
COLD_SHARE = 8  # A loan is due once a block is in the coldest such fraction of the device cache.
_LARGEST_HOST = 2  # A host more than this many times the device gains too little from loans.
_MOST_LOANS = 1024  # Loans are bounded, because each keeps its request's tokens.


@dataclass(eq=False, slots=True)
class _Loan(Generic[Lender]):
    request: Request
    context: Lender
    blocks: list[Hashable]
    last_use: int


class Loans(Generic[Lender]):
    """Lends and reclaims pages. The engine's cache has room for `device_pages` FULL pages."""

    def __init__(self, planner: Planner[HostOnlyOwner], device_pages: int) -> None:
        self._planner, self.scope, geometry = planner, planner.scope, planner.geometry
        small = planner.residency.turnover <= _LARGEST_HOST * device_pages
        self._wanted = small and bool(geometry.page_bytes[FULL]) and not geometry.states
        self._by_block: dict[Hashable, _Loan[Lender]] = {}
        self._open = 0

    def __bool__(self) -> bool:
        return bool(self._open)

    @operation
    def lend(
        self, ended: Request, context: Lender, blocks: Callable[[Part], Sequence[Hashable] | None]
    ) -> None:
        """Lend the released request's pages from its end backwards, while no other path needs them
        and the engine's cache has `blocks` for them. `reclaim` gives the `context` back."""
        if not self._wanted or ended.hold.tip.dead or self._open == _MOST_LOANS:
            return
        radix, loan = self._planner.radix, _Loan(ended, context, [], self._planner.expiry.period)
        for node in reversed(radix.lookup(ended.key, ended.end).path):
            full, below = node.parts[FULL], (child.parts[FULL] for child in node.children.values())
            needed = full.locks or any(part.kept and part.resident for part in below)
            if needed or not full.kept or not full.resident or node.end > ended.end:
                break
            theirs = [blocks(part) for part in node.parts if part.kept and part.resident]
            if None in theirs:
                break
            radix.writer.set_worth(full, DUPLICATE)
            # Several components may lie in the same blocks.
            ours = list(dict.fromkeys(block for of_part in theirs for block in of_part or ()))
            near = node.end + self._planner.retention.slack + 1
            # This loan takes over the loan of the conversation's earlier turn.
            self._close(
                [old for old in self._loans_of(ours) if old is not loan and old.request.end <= near]
            )
            ours = [block for block in ours if block not in self._by_block]
            self._by_block.update(dict.fromkeys(ours, loan))
            loan.blocks += ours
        self._open += bool(loan.blocks)

    def reclaim(self, cold: Iterable[Hashable]) -> Iterator[tuple[Request, Lender, int]]:
        """End each loan with a `cold` block. Yield a request that holds what the host still has,
        the loan's context, and the page up to which the caller should now publish again."""
        planner = self._planner
        for loan in self._close(self._loans_of(cold)):
            if planner.expiry.has_expired(loan.last_use):
                continue
            old = loan.request
            found = planner.radix.lookup(old.key, old.end)
            request = Request(old.key, found, old.hold.hints, end=found.hit)
            request.prompt_tokens, request.resumes = old.prompt_tokens, old.resumes
            request.points, request.saved, request.admitted = old.points, old.saved, True
            request.last_use, request.lost_write = loan.last_use, old.lost_write
            planner.hold(request)
            yield request, loan.context, old.end
            planner.finish(request)
            planner.release(request)

    def forget(self) -> None:
        """Drop all loans, after a flush has dropped their pages."""
        self._by_block, self._open = {}, 0

    def _loans_of(self, blocks: Iterable[Hashable]) -> list[_Loan[Lender]]:
        return list(dict.fromkeys(filter(None, map(self._by_block.get, blocks))))

    def _close(self, loans: list[_Loan[Lender]]) -> list[_Loan[Lender]]:
        for loan in loans:
            for block in loan.blocks:
                del self._by_block[block]
        self._open -= len(loans)
        return loans
