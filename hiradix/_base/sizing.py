"""Turns a device budget into pages for each component."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Mapping

from hiradix._base.errors import InvalidArgumentError
from hiradix._base.geometry import Geometry
from hiradix._base.layout import FULL, Layout
from hiradix._base.units import format_size, parse_size, whole_number

_SWA_SHARE = 4  # An SWA pool has a quarter of FULL's tokens,
_SWA_FLOOR = 16384  # but at least a window and two usual prefill chunks, if FULL has as many.
_MAX_PAGES = 2**31 - 2
_TOKENS_OF_A_STATE = 4096  # In today's models a state has about the bytes of so many tokens,
_STATE_FLOOR = 8  # and this many leave room for two requests and their hits.
MIN_STATES = 4
"""The fewest states in a pool: the three slots of one request, and the state that it hits."""


def virtual_pages(layout: Layout) -> int:
    """Return ample FULL pages for a model without FULL layers. Each costs four bytes a window."""
    return layout.pages_for(1 << 22)


def pages_for_tokens(
    layout: Layout, tokens: int | Mapping[str, int], states: int | None = None
) -> list[int]:
    """Return each pool's pages, for `tokens` in every component of KV or a count for each name."""
    sized = [c.name for c in layout.components if c.buffers and not c.state]
    if isinstance(tokens, Mapping):
        by_name, most = tokens, 0
    else:
        by_name, most = dict.fromkeys(sized, tokens), whole_number(tokens, "device_tokens", 1)
    geometry = Geometry(layout)
    pages = [virtual_pages(layout)] * len(geometry.paged)
    for name, count in by_name.items():
        if layout.index(name) in geometry.states:
            raise InvalidArgumentError(f"{name!r} is recurrent state: size it with device_states")
        pages[layout.index(name)] = layout.pages_for(whole_number(count, "device_tokens", 1))
        most = max(most, count)
    if missing := [name for name in sized if name not in by_name]:
        raise InvalidArgumentError(f"device_tokens has no count for the components {missing}")
    pages += _states(geometry, most, states)
    if max(pages) > _MAX_PAGES:
        raise InvalidArgumentError(f"a pool cannot have more than {_MAX_PAGES} pages")
    return pages


def pages_for_memory(layout: Layout, memory: int | str, states: int | None = None) -> list[int]:
    """Return the pages of the largest pools that fit in `memory`, reserved pages included."""
    geometry = Geometry(layout)

    def split(full: int) -> list[int]:
        pages = [full]
        for c in geometry.windows:
            floor = layout.pages_for((layout.components[c].window or 0) + _SWA_FLOOR)
            pages.append(min(full, max(full // _SWA_SHARE, floor)))
        return pages + _states(geometry, full * layout.page_size, states)

    def cost(full: int) -> int:
        return sum((n + 1) * size for n, size in zip(split(full), layout.page_bytes, strict=True))

    budget = parse_size(memory, "device_memory")
    if budget < cost(1):
        least = f"one page and {split(1)[-1]} states take" if geometry.states else "one page takes"
        raise InvalidArgumentError(
            f"device_memory is {format_size(budget)}, but {least} {format_size(cost(1))}"
        )
    pages = split(bisect_right(range(1, _MAX_PAGES), budget, key=cost))
    if not layout.components[FULL].buffers:
        # FULL pages take no memory here, so without windows any number of them would fit.
        pages[FULL] = max(pages[FULL] if geometry.windows else 0, virtual_pages(layout))
    return pages


def _states(geometry: Geometry, tokens: int, states: int | None) -> list[int]:
    if states is None:
        states = max(_STATE_FLOOR, tokens // _TOKENS_OF_A_STATE)
    elif not geometry.states:
        raise InvalidArgumentError("device_states was given, but the layout has no recurrent state")
    return [whole_number(states, "device_states", MIN_STATES)] * len(geometry.states)
