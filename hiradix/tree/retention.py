"""Where requests are likely to resume, which is where SWA is worth its bytes."""

from hiradix.layout import Layout
from hiradix.tree.radix import Lookup


class Retention:
    """Its answers are ranges (first, last) of page boundaries that should stay resumable."""

    def __init__(self, layout: Layout) -> None:
        self._page_size = layout.page_size

    def for_prompt(self, tokens: int, found: Lookup) -> list[tuple[int, int]]:
        # A repeat resumes before the last token, and the next turn after it.
        ranges = [((tokens - 1) // self._page_size, tokens // self._page_size)]
        if found.seen > found.hit:
            # An earlier request came this far with it, so a third may too.
            ranges.append((found.seen, found.seen))
        return ranges

    def for_end(self, page: int) -> tuple[int, int]:
        return page, page
