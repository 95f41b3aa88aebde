"""A layout as the planner counts it: in pages, and by the number of each component."""

from __future__ import annotations

from typing import TYPE_CHECKING

from hiradix._base.rules import Chunk, Full, State, Window

if TYPE_CHECKING:
    from hiradix._base.layout import Component, Layout


class Geometry:
    """The components of each kind, and the pages that a query reads in them.

    component   0      1 ... n     n + 1 ...
                FULL   windows     states
                └──── paged ───┘
    """

    def __init__(self, layout: Layout) -> None:
        self.components, self.page_size = layout.components, layout.page_size
        self.page_bytes, self.context_parallel = layout.page_bytes, layout.context_parallel
        self.rules = tuple(map(self._rule, self.components))
        self.paged = range(sum(not c.state for c in self.components))
        self.windows = self.paged[1:]
        self.states = range(len(self.paged), len(self.components))

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def pages_in(self, component: int, count: int) -> int:
        """Return the pages for `count` tokens of a component, or `count` recurrent states."""
        return count if component in self.states else self.pages_for(count)

    def first_page(self, component: int, position: int) -> int:
        """Return the first page that the query at `position` reads. A window counts the query."""
        return self.rules[component].first_page(position)

    def first_pages(self, position: int) -> list[int]:
        """Return the `first_page` of each component."""
        return [rule.first_page(position) for rule in self.rules]

    def first_pages_to_resume(self, page: int) -> list[int]:
        """Return the first page of each component that resuming after `page` pages needs."""
        position = page * self.page_size
        return [rule.first_page(position) for rule in self.rules]

    def _rule(self, component: Component) -> Full:
        if component.window is None:
            return (State if component.state else Full)(self.page_size)
        return (Chunk if component.chunked else Window)(self.page_size, component.window)
