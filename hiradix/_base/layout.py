"""What a model keeps per token."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cached_property
from typing import Any

from hiradix._base.errors import LayoutError
from hiradix._base.geometry import Geometry
from hiradix._base.units import whole_number

FULL = 0
"""The index of the FULL component in every layout."""

_ITEM_BYTES = {
    **dict.fromkeys(("float64", "int64"), 8),
    **dict.fromkeys(("float32", "int32"), 4),
    **dict.fromkeys(("bfloat16", "float16", "int16"), 2),
    **dict.fromkeys(("uint8", "int8", "float8_e4m3fn", "float8_e4m3fnuz"), 1),
    **dict.fromkeys(("float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu"), 1),
}


def _set(record: object, **values: object) -> None:
    for name, value in values.items():
        object.__setattr__(record, name, value)


def _size(value: object, what: str) -> int:
    """Sizes end up in arrays and kernels, which count in 64 bits."""
    if (number := whole_number(value, what, 1, LayoutError)) >= 1 << 63:
        raise LayoutError(f"{what} must be below 2**63, got {number}")
    return number


@dataclass(frozen=True)
class Buffer:
    """One tensor of a layer: K, V, an MLA latent, scales. Its content is opaque.

    `shape` is that of one row, `dtype` a torch dtype or its name. A compressed buffer has
    one row for every `tokens_per_row` tokens, and a row of recurrent state is one whole state.
    A `sharded` buffer differs between ranks that are otherwise identical, as state always does.
    """

    layer: int
    name: str
    shape: tuple[int, ...]
    dtype: Any
    tokens_per_row: int = 1
    sharded: bool = field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        what = f"buffer {self.name!r} of layer {self.layer!r}"
        if not isinstance(self.name, str):
            raise LayoutError(f"{what}: the name must be a str")
        dtype = str(self.dtype).removeprefix("torch.")
        if dtype not in _ITEM_BYTES:
            raise LayoutError(f"{what}: dtype {dtype!r} is not one of {', '.join(_ITEM_BYTES)}")
        if not isinstance(self.sharded, bool):
            raise LayoutError(f"{what}: sharded must be True or False, got {self.sharded!r}")
        if not isinstance(self.shape, Iterable):
            raise LayoutError(f"{what}: shape must be a tuple, got {self.shape!r}")
        _set(
            self,
            layer=whole_number(self.layer, f"{what}: layer", 0, LayoutError),
            shape=tuple(_size(n, f"{what}: a size") for n in self.shape),
            dtype=dtype,
            tokens_per_row=whole_number(
                self.tokens_per_row, f"{what}: tokens_per_row", 1, LayoutError
            ),
        )

    @cached_property
    def row_bytes(self) -> int:
        return math.prod(self.shape) * _ITEM_BYTES[self.dtype]


@dataclass(frozen=True)
class Component:
    """Buffers that share a reuse rule: FULL, SWA with a `window` that counts the query, or
    recurrent `state`. A `chunked` window starts anew at each multiple of its length, as in Llama-4.
    """

    name: str
    buffers: Sequence[Buffer]
    window: int | None = None
    _: KW_ONLY
    chunked: bool = False
    state: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.name, str):
            raise LayoutError(f"component {self.name!r}: the name must be a str")
        if not is_list_of(self.buffers, Buffer):
            raise LayoutError(f"component {self.name!r}: buffers must be a list of Buffer objects")
        # Layer order is the order of a restore.
        _set(self, buffers=tuple(sorted(self.buffers, key=lambda buffer: buffer.layer)))
        what = f"component {self.name!r}"
        if not (isinstance(self.chunked, bool) and isinstance(self.state, bool)):
            raise LayoutError(f"{what}: chunked and state must be True or False")
        if self.window is not None:
            _set(self, window=_size(self.window, f"the window of {what}"))
        elif self.chunked:
            raise LayoutError(f"{what} is chunked, so it needs a window")
        if (self.window or self.state) and not self.buffers:
            raise LayoutError(f"{what} has no buffers")
        if self.state and (self.window or any(b.tokens_per_row > 1 for b in self.buffers)):
            raise LayoutError(f"{what} is recurrent state, which has no window or tokens_per_row")


@dataclass(frozen=True)
class Layout:
    """A model's components, and the page size in tokens.

    `components[0]` is always FULL, and those of recurrent state come last. A model without FULL
    layers gets an empty one, whose pages take no memory and only key the translation.

    With `context_parallel=(size, rank)` this rank stores only the tokens whose
    `position % size == rank`, so a page has `page_size / size` rows. States are not shared out.
    """

    components: Sequence[Component]
    page_size: int = 16
    context_parallel: tuple[int, int] = field(default=(1, 0), kw_only=True)

    def __post_init__(self) -> None:
        if not is_list_of(self.components, Component):
            raise LayoutError("components must be a list of Component objects")
        windows = [c for c in self.components if c.window is not None]
        states = [c for c in self.components if c.state]
        full = [c for c in self.components if not (c.window or c.state)] or [Component("full", ())]
        if len(full) > 1:
            raise LayoutError("only one component may have no window: merge the FULL layers")
        _set(
            self,
            components=(*full, *windows, *states),
            page_size=_size(self.page_size, "page_size"),
        )
        if not self.buffers:
            raise LayoutError("a layout needs at least one buffer")
        _require_unique([c.name for c in self.components], "component")
        _require_unique([(b.layer, b.name) for b in self.buffers], "buffer")
        self._check_rows()

    def _check_rows(self) -> None:
        if not isinstance(self.context_parallel, tuple) or len(self.context_parallel) != 2:
            raise LayoutError(f"context_parallel must be (size, rank), got {self.context_parallel}")
        size = whole_number(self.context_parallel[0], "the context-parallel size", 1, LayoutError)
        rank = whole_number(self.context_parallel[1], "the context-parallel rank", 0, LayoutError)
        if rank >= size:
            raise LayoutError(f"context-parallel rank {rank} is not below the size {size}")
        _set(self, context_parallel=(size, rank))
        for buffer in (b for c in self.components if not c.state for b in c.buffers):
            what = f"buffer {buffer.name!r} of layer {buffer.layer}"
            if size > 1 and buffer.tokens_per_row > 1:
                raise LayoutError(f"{what} is compressed, which context parallelism cannot shard")
            if self.page_size % (period := buffer.tokens_per_row * size):
                raise LayoutError(
                    f"{what} has one row per {period} tokens, so page_size must be a multiple "
                    f"of {period}, got {self.page_size}"
                )

    @classmethod
    def for_attention(
        cls,
        windows: Sequence[int | None],
        *,
        kv_heads: int,
        head_dim: int,
        dtype: Any,
        page_size: int = 16,
    ) -> Layout:
        """Buffers "k" and "v" for each layer. `windows[layer]` is None for a FULL layer."""
        if not is_list_of(windows, object):
            raise LayoutError(f"windows must list a window or None for each layer, got {windows!r}")
        buffers = [
            (window, Buffer(layer, name, (kv_heads, head_dim), dtype))
            for layer, window in enumerate(windows)
            for name in "kv"
        ]
        return cls(group_by_window(buffers), page_size)

    @cached_property
    def buffers(self) -> tuple[Buffer, ...]:
        return tuple(buffer for component in self.components for buffer in component.buffers)

    @cached_property
    def layers(self) -> tuple[int, ...]:
        """The layers that own KV or state."""
        return tuple(sorted({buffer.layer for buffer in self.buffers}))

    def index(self, component: str) -> int:
        """The position of the named component in `components`."""
        names = [c.name for c in self.components]
        if component not in names:
            raise LayoutError(f"no component is named {component!r}; the layout has {names}")
        return names.index(component)

    def rows_per_page(self, buffer: Buffer) -> int:
        if buffer in self._state_buffers:
            return 1
        return self.page_size // (buffer.tokens_per_row * self.context_parallel[0])

    def buffer_bytes(self, buffer: Buffer) -> int:
        """The bytes of one page in one buffer."""
        return self.rows_per_page(buffer) * buffer.row_bytes

    @cached_property
    def page_bytes(self) -> tuple[int, ...]:
        """The bytes of one page, for each component."""
        return tuple(sum(map(self.buffer_bytes, c.buffers)) for c in self.components)

    def pages_for(self, tokens: int) -> int:
        return self._geometry.pages_for(tokens)

    def first_page(self, component: int, position: int) -> int:
        """The first page that the query at `position` reads. A window counts the query."""
        return self._geometry.first_page(component, position)

    def first_pages(self, position: int) -> list[int]:
        """`first_page` for each component."""
        return self._geometry.first_pages(position)

    @cached_property
    def _geometry(self) -> Geometry:
        return Geometry(self)

    @cached_property
    def _state_buffers(self) -> frozenset[Buffer]:
        return frozenset(b for c in self.components if c.state for b in c.buffers)


def with_buffers(layout: Layout, extra: Sequence[Sequence[Buffer]]) -> Layout:
    """Return the layout as this rank stores it, with `extra[i]` added to component i."""
    components = []
    for component, more in zip(layout.components, extra, strict=True):
        size = 1 if component.state else layout.context_parallel[0]
        ours = [replace(b, tokens_per_row=b.tokens_per_row * size) for b in component.buffers]
        components.append(replace(component, buffers=(*ours, *more)))
    return Layout(components, layout.page_size)


def group_by_window(buffers: Iterable[tuple[int | None, Buffer]]) -> list[Component]:
    """One component for each window: "full", and "swa" or, if windows differ, "swa<window>"."""
    groups: dict[int | None, list[Buffer]] = {}
    for window, buffer in buffers:
        if window is not None:
            window = _size(window, f"the window of layer {buffer.layer}")
        groups.setdefault(window, []).append(buffer)
    several = len(groups.keys() - {None}) > 1
    return [
        Component("full" if window is None else f"swa{window if several else ''}", group, window)
        for window, group in groups.items()
    ]


def is_list_of(items: object, kind: type) -> bool:
    """Whether `items` is a collection of `kind`. An iterator is not, as a check would use it up."""
    return isinstance(items, Collection) and all(isinstance(item, kind) for item in items)


def _require_unique(names: Sequence[object], kind: str) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise LayoutError(f"{kind} {name!r} appears twice")
