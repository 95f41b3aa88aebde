"""Turns a device budget into pages for each component."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Mapping

from hiradix._errors import InvalidArgumentError
from hiradix._layout import FULL, Layout
from hiradix._units import format_size, parse_size, whole_number

_SWA_SHARE = 4  # An SWA pool has a quarter of FULL's tokens,
_SWA_FLOOR = 16384  # but where FULL has as many, a window and two usual prefill chunks.
_MAX_PAGES = 2**31 - 2


def virtual_pages(layout: Layout) -> int:
    """FULL pages for a model without FULL layers: they cost four bytes a window, so be ample."""
    return layout.pages_for(1 << 22)


def pages_for_tokens(layout: Layout, tokens: int | Mapping[str, int]) -> list[int]:
    """Every component gets `tokens`, or the count under its name, rounded up to pages."""
    sized = [component.name for component in layout.components if component.buffers]
    by_name = tokens if isinstance(tokens, Mapping) else dict.fromkeys(sized, tokens)
    pages = [virtual_pages(layout)] * len(layout.components)
    for name, count in by_name.items():
        pages[layout.index(name)] = layout.pages_for(whole_number(count, "device_tokens", 1))
    if missing := [name for name in sized if name not in by_name]:
        raise InvalidArgumentError(f"device_tokens has no count for the components {missing}")
    if max(pages) > _MAX_PAGES:
        raise InvalidArgumentError(f"a pool cannot have more than {_MAX_PAGES} pages")
    return pages


def pages_for_memory(layout: Layout, memory: int | str) -> list[int]:
    """The largest pools that fit in `memory`, their reserved pages included."""

    def split(full: int) -> list[int]:
        pages = [full]
        for component in layout.components[1:]:
            floor = layout.pages_for((component.window or 0) + _SWA_FLOOR)
            pages.append(min(full, max(full // _SWA_SHARE, floor)))
        return pages

    def cost(full: int) -> int:
        return sum((n + 1) * size for n, size in zip(split(full), layout.page_bytes, strict=True))

    budget = parse_size(memory, "device_memory")
    if budget < cost(1):
        raise InvalidArgumentError(
            f"device_memory is {format_size(budget)}, but one page takes {format_size(cost(1))}"
        )
    pages = split(bisect_right(range(1, _MAX_PAGES), budget, key=cost))
    if not layout.components[FULL].buffers:
        pages[FULL] = max(pages[FULL], virtual_pages(layout))
    return pages
