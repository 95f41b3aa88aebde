"""vLLM's cache groups as hiradix's components, and its tensors as their pools.

Each group has a block table of its own, so each is a component. A page is as long as the least
common multiple of the groups' blocks. A group with shorter blocks is several components over
the same tensors, which take its blocks in turn:

    page            |       0       |       1       |
    blocks of 32    |   a   |   b   |   c   |   d   |     components (a, c) and (b, d)
    blocks of 64    |       e       |       f       |     component (e, f)

A hit ends with a page, so blocks that a short window never reaches from there are left out, and
so are recurrent states from the middle of a page.
"""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from hiradix._base.errors import LayoutError
from hiradix._base.layout import FULL, Buffer, Component, Layout
from hiradix._base.options import Verify
from hiradix._base.plans.copies import ALIGN, PLANES, ArenaShape
from hiradix._base.plans.host_pages import ALONE, Sharers, arena_shape, require_host_page, shared
from hiradix._runtime.canary import stored_layout
from hiradix._runtime.pipeline import padded
from hiradix._transfer.device.pools import Pools


class Layer(NamedTuple):
    """A block of this layer has `block_bytes`, padding included, in `runs` contiguous pieces.

    Layers with an equal `place` lie over the same memory. An `identical` one has the same KV on
    all workers that share an arena.
    """

    name: str
    dtype: torch.dtype
    block_bytes: int
    runs: int = 1
    place: Hashable = None
    identical: bool = False


class Group(NamedTuple):
    """One of vLLM's cache groups. `window` counts the query, and is None for FULL layers and for
    recurrent `state`. In a pipeline, no stage's block has more bytes and runs than `largest`."""

    layers: Sequence[Layer]
    block_size: int
    window: int | None = None
    largest: tuple[int, int] | None = None
    chunked: bool = False
    state: bool = False


class Track(NamedTuple):
    """A component's blocks are every `step`-th block of its `group`, from the block `first`."""

    group: int
    first: int
    step: int


class BlockMap:
    """Maps vLLM's blocks to pages, whose host size is the same in the scheduler and every worker.

    `longest` is the most tokens in a request.
    """

    def __init__(
        self,
        groups: Sequence[Group],
        longest: int,
        verify: Verify = "off",
        sharers: Sharers = ALONE,
    ) -> None:
        self.groups, size = groups, math.lcm(*(group.block_size for group in groups))
        self.tracks: list[Track | None] = [None]
        self._sources: dict[tuple[int, str], tuple[Layer, int]] = {}
        components, alike = [Component("full", ())], defaultdict[Hashable, list[int]](list)
        # A layout has its states last.
        for g, group in sorted(enumerate(groups), key=lambda item: item[1].state):
            step, tokens_per_row = size // group.block_size, 1 if group.state else size
            for first in range(step - 1 if group.state else 0, step):
                # A block that ends before its page does leaves the window that much sooner.
                early, window = (step - 1 - first) * group.block_size, group.window
                if window and early and (window := window - early) <= 1:
                    continue
                track, suffix = Track(g, first, step), f" [{first}]" if step > 1 else ""
                name = f"group {g}{suffix}"
                # A stage may have no layer of a group, and must still store its pages.
                stand_in = Buffer(0, f"{name}, empty", (ALIGN,), "uint8", tokens_per_row)
                buffers = self._buffers(group, suffix, tokens_per_row) or [stand_in]
                if window is None and not group.state and self.tracks[FULL] is None:
                    self.tracks[FULL], components[FULL] = track, Component(name, buffers)
                    continue
                self.tracks.append(track)
                # The canary's tags are a component's own, and other stages have other layers.
                alone = verify != "off" or group.largest
                alike[g if alone else _kind(group), first].append(len(components))
                # A layout has one FULL component, so a second gets a window that covers everything.
                window = None if group.state else window or longest + 1
                chunked = group.chunked and not early
                components.append(
                    Component(name, buffers, window, chunked=chunked, state=group.state)
                )
        self.alike = [[FULL], *alike.values()]
        """All components, in lists of those that have one rule and lie over the same memory."""
        self.layout = shared(stored_layout(Layout(components, size), verify), sharers)
        if groups[0].largest:
            sizes = [_host_bytes(groups[t.group], sharers.ranks) if t else 0 for t in self.tracks]
            self.layout = padded(self.layout, [sizes])

    def arena(self, host_memory: int) -> ArenaShape:
        require_host_page(self.layout, host_memory)
        return arena_shape(self.layout, host_memory)

    def tables(self, blocks: Sequence[Sequence[Any]], start: int, end: int) -> list[list[int]]:
        """Return each component's pages [start, end), from a request's blocks in each group."""
        tables = []
        for track in self.tracks:
            if track is None:
                tables.append([0] * (end - start))
            else:
                group, first, step = track
                ours = blocks[group][start * step + first : end * step : step]
                tables.append([block.block_id for block in ours])
        return tables

    def pools(self, caches: Mapping[str, torch.Tensor], blocks: int) -> Pools:
        """Wrap vLLM's tensors as pools. Groups may lie over the same memory, as a block belongs to
        one at a time. Block 0, vLLM's null block, is hiradix's reserved page."""
        tensors = {}
        for key, (layer, run) in self._sources.items():
            if layer.name not in caches:
                raise LayoutError(f"vLLM registered no KV cache for the layer {layer.name!r}")
            tensors[key] = _paged(caches[layer.name], layer, run, blocks)
        device = next(iter(tensors.values())).device
        pools = Pools(self.layout, device, [blocks - 1] * len(self.tracks), tensors)
        for alike in self.alike:
            places = {frozenset((t.data_ptr(), t.stride()) for t in pools.raw[c]) for c in alike}
            if len(places) > 1:
                raise LayoutError("vLLM's groups do not share memory as its configuration says")
        return pools

    def _buffers(self, group: Group, suffix: str, tokens_per_row: int) -> list[Buffer]:
        buffers = []
        for layer in group.layers:
            number = re.search(r"\d+", layer.name)  # Only reports and the order of a copy use it.
            shape = (layer.block_bytes // layer.runs // layer.dtype.itemsize,)
            for run in range(layer.runs):
                name = layer.name + suffix + (f" head {run}" if layer.runs > 1 else "")
                buffer = Buffer(
                    int(number[0]) if number else 0,
                    name,
                    shape,
                    layer.dtype,
                    tokens_per_row,
                    sharded=not layer.identical,
                )
                self._sources[buffer.layer, name] = layer, run
                buffers.append(buffer)
        return buffers


def _kind(group: Group) -> Hashable:
    if not group.layers or any(layer.place is None for layer in group.layers):
        return object()
    layers = tuple(layer._replace(name="") for layer in group.layers)
    return group._replace(layers=layers)


def _host_bytes(group: Group, ranks: int) -> int:
    """Return enough host bytes for any stage's block in any alignment, with the canary's tag.

    Where `ranks` share an arena, each has its own tag and its own state.
    """
    assert group.largest is not None
    (block_bytes, runs), unit = group.largest, ALIGN * PLANES
    own = ALIGN * runs + 2 * unit + group.state * (block_bytes + ALIGN * runs)
    others = own * PLANES // (PLANES // ranks) - own
    return (block_bytes + 2 * ALIGN * runs + others) // unit * unit + 4 * unit


def _paged(cache: torch.Tensor, layer: Layer, run: int, blocks: int) -> torch.Tensor:
    """View one run of each block as (blocks, 1, n), from (kernel blocks, heads, tokens, K+V)."""
    what = (
        f"the KV cache of the layer {layer.name!r}, with dtype {cache.dtype}, shape "
        f"{tuple(cache.shape)} and strides {cache.stride()},"
    )
    if (cache.dtype, layer.dtype) == (torch.uint8, torch.int8):
        cache = cache.view(torch.int8)  # vLLM types a state's raw bytes as either of the two.
    if cache.ndim != 4 or cache.dtype != layer.dtype or len(cache) % blocks:
        raise LayoutError(f"{what} is not {blocks} blocks of {layer.dtype}")
    view: torch.Tensor = cache.unflatten(0, (blocks, -1))
    if layer.runs > 1:
        view = view[:, :, run]
    size = layer.block_bytes // layer.runs // layer.dtype.itemsize
    reach = 1 + sum((n - 1) * s for n, s in zip(view.shape[1:], view.stride()[1:], strict=True))
    if not reach <= size <= view.stride(0):
        raise LayoutError(f"{what} does not have {layer.runs} contiguous runs in each block")
    return view.as_strided((blocks, 1, size), (view.stride(0), size, 1))
