"""The caches that the machine runs on: tiny, so that every pool is always under pressure."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from random import Random
from typing import Literal, get_args

from hiradix._base.errors import InvalidArgumentError
from hiradix._base.geometry import Geometry
from hiradix._base.layout import Buffer, Component, Layout, group_by_window
from hiradix._base.plans.copies import PLANES
from hiradix._base.plans.host_pages import ALONE, PageFormat, Sharers, shared
from hiradix._base.units import whole_number
from hiradix._planner.policy.eviction import Eviction, require_eviction
from hiradix._runtime.runtime import Verify, stored_layout
from hiradix._transfer.cuda_engine import Tuning
from hiradix._transfer.device.pools import resolve_device

Owner = Literal["own", "engine", "host_only"]
OWNERS: tuple[Owner, ...] = get_args(Owner)


def _layout(
    page_size: int,
    *buffers: tuple[int | None, Buffer],
    states: Sequence[Component] = (),
    shard: tuple[int, int] = (1, 0),
) -> Layout:
    return Layout([*group_by_window(buffers), *states], page_size, context_parallel=shard)


def _state(*layers: int, name: str = "state", width: int = 12) -> Component:
    shapes = (("conv", (3, width), "bfloat16"), ("recurrent", (2, 5), "float32"))
    buffers = [Buffer(layer, *shape) for layer in layers for shape in shapes]
    return Component(name, buffers, state=True)


def _kv(
    layer: int, window: int | None, width: int = 16, *, sharded: bool = False
) -> tuple[int | None, Buffer]:
    return window, Buffer(layer, "kv", (width,), "bfloat16", sharded=sharded)


def _groups(layers: Sequence[int], window: int, width: int) -> list[Component]:
    return [Component(f"swa {i}", [_kv(i, window, width)[1]], window) for i in layers]


LAYOUTS = {
    "hybrid": _layout(4, _kv(0, 8), _kv(1, None), _kv(2, 8), _kv(3, None)),
    "page-1": _layout(1, _kv(0, None), _kv(1, 3)),
    "page-16": _layout(16, _kv(0, 21, 4), _kv(1, None, 4)),
    "two-windows": _layout(2, _kv(0, 3), _kv(1, None), _kv(2, 9, sharded=True)),
    "wide-window": _layout(2, _kv(0, None, 4), _kv(1, 33, 4)),
    "window-1": _layout(2, _kv(0, 1), _kv(1, None), _kv(2, 2)),
    "full-only": _layout(4, _kv(0, None), _kv(1, None)),
    "swa-only": _layout(3, _kv(0, 7), _kv(1, 7)),
    "odd-rows": _layout(
        2,
        (None, Buffer(0, "packed", (584,), "uint8")),
        (6, Buffer(1, "k", (1, 7), "float8_e4m3fn")),
        (6, Buffer(1, "scale", (), "float32")),
    ),
    "compressed": _layout(
        8,
        (None, Buffer(0, "summary", (6,), "float16", tokens_per_row=4)),
        _kv(0, 12, 4),
        (None, Buffer(1, "index", (5,), "float32", tokens_per_row=8)),
    ),
    # The window is shorter than a page, which outweighs a FULL one. A draft follows the last layer.
    "deepseek-v4": _layout(
        8,
        *(_kv(layer, 5, 12) for layer in range(3)),
        (None, Buffer(1, "compressed", (19,), "uint8", tokens_per_row=4)),
        (None, Buffer(1, "index", (5,), "uint8", tokens_per_row=4)),
        (5, Buffer(1, "state", (40,), "float32", tokens_per_row=8)),
        (None, Buffer(2, "compressed", (19,), "uint8", tokens_per_row=8)),
        (5, Buffer(2, "draft", (12,), "bfloat16", sharded=True)),
    ),
    # vLLM cuts layers of one kind into equal groups, which its front end bundles again.
    "groups": Layout([*_groups((0, 1, 3), 6, 32), Component("full", [_kv(2, None)[1]])], 4),
    "context-parallel": _layout(4, _kv(0, None), _kv(1, 6), shard=(2, 1)),
    # Smaller pages are not worth packing.
    "packed": _layout(2, _kv(0, None, 1536), _kv(1, 5, 3076), _kv(2, None, 1536, sharded=True)),
    # Each sixteenth of a FULL page has a whole block of the codec, and a short one.
    "packed-blocks": _layout(1, _kv(0, None, 18440), _kv(1, 2, 3072)),
    "packed-fp8": _layout(
        2,
        (None, Buffer(0, "mixed", (4376,), "uint8")),
        (3, Buffer(1, "k", (2304,), "float8_e5m2")),
        (3, Buffer(1, "v", (1152,), "float16")),
    ),
    "state": _layout(4, _kv(1, None), _kv(3, None), states=[_state(0, 2)]),
    "state-only": _layout(3, states=[_state(0, 1)]),
    "state-and-window": _layout(2, _kv(0, 5), _kv(2, None), states=[_state(1, 3)]),
    # Layer 1 has both attention and a recurrence, as in Falcon-H1.
    "two-states": _layout(1, _kv(1, None), states=[_state(0, 2), _state(1, name="other", width=5)]),
    "state-context-parallel": _layout(4, _kv(0, None), states=[_state(1)], shard=(2, 1)),
    "state-groups": _layout(
        2, _kv(2, None), states=[_state(i, name=f"s{i}", width=36) for i in (0, 1)]
    ),
    "packed-groups": Layout(
        [*_groups((0, 2), 3, 4096), Component("full", [_kv(1, None, 1536)[1]])], 1
    ),
    "packed-state": _layout(2, _kv(1, None, 3072), states=[_state(0, 2, width=1536)]),
}
"""What `hiradix stress` runs on."""


@dataclass(frozen=True)
class Setup:
    """A cache with `pages` device pages for each component, or slots if it is a state.

    With `adopt` the pools are an engine's tensors, interleaved page by page. With `faults` copies
    fail and pages get damaged. `tuning` applies on a GPU. With `pack` most large pages
    pack, and some overflow.

    `owner` says who allocates the device pages, on one rank or on two `ranks`. The host arena has
    `chunks`. With `jitter`, two computations of the same KV differ in their lowest bits. Two
    ranks may be `identical`: they then share an arena, to which each gives `host_bytes`.

    With a `span` of some pages it has storage, whose store is slow and faulty. With `record` it
    writes a trace. A learned `eviction` that is `eager` leaves LRU at once. With `queues`, a prompt
    that is matched is also expected, and under `host_only` each request lends its pages.

    Under `engine`, keys may be `bigrams`. There and under `own`, the ranks may be the stages of a
    `pipeline`, or if they are identical the ranks of one stage.
    Under `host_only`, windows may be `chunked`: they start anew at each multiple of their length.
    """

    layout: Layout
    pages: tuple[int, ...]
    host_bytes: int = 0
    verify: Verify = "off"
    adopt: bool = False
    faults: bool = False
    device: str = "cpu"
    tuning: Tuning | None = None
    pack: bool = False
    owner: Owner = "own"
    ranks: int = 1
    chunks: int = 1
    jitter: bool = False
    bigrams: bool = False
    pipeline: bool = False
    chunked: bool = False
    identical: bool = False
    span: int = 0
    record: bool = False
    eviction: Eviction = "learned"
    eager: bool = False
    queues: bool = False

    @cached_property
    def geometry(self) -> Geometry:
        return Geometry(self.layout)

    def __post_init__(self) -> None:
        _require_layout(self.layout)
        object.__setattr__(self, "device", str(resolve_device(self.device)))
        if len(self.pages) != (count := len(self.layout.components)):
            raise InvalidArgumentError(f"pages must have a count for each of {count} components")
        if self.owner == "own" and len({self.pages[c] for c in self.geometry.states}) > 1:
            raise InvalidArgumentError("under the owner 'own' all states have one count of slots")
        if self.owner not in OWNERS:
            raise InvalidArgumentError(f"owner must be one of {OWNERS}, got {self.owner!r}")
        if whole_number(self.ranks, "ranks", 1) > 2:
            raise InvalidArgumentError(f"ranks must be 1 or 2, got {self.ranks}")
        whole_number(self.chunks, "chunks", 1)
        require_eviction(self.eviction)
        if self.bigrams and self.owner != "engine":
            raise InvalidArgumentError("bigrams need the owner 'engine'")
        if self.pipeline and self.owner == "host_only":
            raise InvalidArgumentError("a pipeline needs the owner 'own' or 'engine'")
        if self.pipeline and (self.faults or self.pack):
            raise InvalidArgumentError("a pipeline does not pack, and a fault would stop it")
        if self.identical and not (self.ranks == 2 and self.host_bytes):
            raise InvalidArgumentError("identical needs two ranks and a host tier")
        if whole_number(self.span, "span") and not self.host_bytes:
            raise InvalidArgumentError("a span is for storage, which needs a host tier")
        if self.chunked:
            if self.owner != "host_only":
                raise InvalidArgumentError("chunked needs the owner 'host_only'")
            object.__setattr__(self, "layout", _chunked(self.layout))

    def __repr__(self) -> str:
        names = [
            f"LAYOUTS[{name!r}]"
            for name, known in LAYOUTS.items()
            if self.layout == (_chunked(known) if self.chunked else known)
        ]
        options = [
            f"{field.name}={value!r}"
            for field in fields(self)[1:]
            if (value := getattr(self, field.name)) != field.default
        ]
        return f"Setup({', '.join([*(names or [repr(self.layout)]), *options])})"

    @classmethod
    def draw(
        cls, layout: Layout, random: Random, device: str = "cpu", owner: Owner | None = None
    ) -> Setup:
        """Pools of a few windows, and a host from nothing to several times their size.

        Without an `owner` it is a lone `PrefixCache` with no storage, so that every rule of the
        library applies, and `replace` can vary each option by itself.
        """
        if owner is not None:
            return cls._draw(layout, random, device, owner)
        drawn = cls._draw(layout, random, device, "own")
        return replace(drawn, ranks=1, pipeline=False, identical=False, span=0)

    @classmethod
    def _draw(
        cls, layout: Layout, random: Random, device: str, owner: Owner | None = None
    ) -> Setup:
        """With any of the options, and by default under any owner."""
        _require_layout(layout)
        windows = [layout.pages_for(c.window or 0) for c in layout.components[1:] if not c.state]
        unit = max([3, *windows])
        full = random.randint(2 * unit, 4 * unit + 12)
        swa = [random.randint(w + 2, max(3 * w + 6, full)) for w in windows]
        pages = (full * random.choice((1, 1, 1, 1, 1, 3)), *swa)  # Some have room for long answers.
        if states := Geometry(layout).states:  # From room for one lease to room for many snapshots.
            pages += (random.choice((4, 5, 7, 9, 12, 14, 18, 30)),) * len(states)
        owner = owner or random.choice(OWNERS)
        faults = random.random() > 0.6
        # Damage needs the canary, so it is on more often where faults strike.
        verify = random.choice(_MODES if faults else _MODES[:1] * 6 + _MODES)
        formats = PageFormat.of(stored_layout(layout, verify))
        slices = [page.slice_bytes for page in formats]
        pools = PLANES * sum(count * size for count, size in zip(pages, slices, strict=True))
        host = int(pools * random.choice((1, 2, 4, 0.1, 0.3, 0.6, 1.5, 3, 6, 0)))
        chunks = random.choice((1, 1, 1, 2, 3, 5))
        if host or owner == "host_only":
            host = max(host, chunks * PLANES * sum(slices))
        # An adopted model without FULL layers gets millions of FULL pages.
        adopt = random.random() > 0.7 and bool(layout.components[0].buffers)
        tuning = None if device == "cpu" else _draw_tuning(random, max(slices))
        pack = any(page.kinds for page in formats) and random.random() > 0.1
        ranks, jitter = 1 + (random.random() < 0.2), random.random() < 0.5
        bigrams, pipeline = (owner == "engine" and random.random() < p for p in (0.3, 0.15))
        if pipeline := pipeline or (owner == "own" and full % 11 == 3):
            ranks, faults, pack = 2, False, False
        options = (verify, adopt, faults, device, tuning, pack, owner, ranks, chunks, jitter)
        chunked = owner == "host_only" and full % 4 == 0
        identical = ranks == 2 and host > 0 and pages[-1] % 2 == 1
        span = (1, 2, 4)[full // 3 % 3] if host and full % 3 == 1 else 0
        derived = (chunked, identical, span, full % 5 < 2)  # Without a draw, so that seeds last.
        eviction: Eviction = "learned" if full % 7 else "lru"
        order = (eviction, full % 7 > 2, full // 2 % 3 == 0)
        setup = cls(layout, pages, host, *options, bigrams, pipeline, *derived, *order)
        shares = {c: sum(pages[m] for m in some) for some in alike_components(setup) for c in some}
        return replace(setup, pages=tuple(shares[c] for c in range(len(pages))))


def alike_components(setup: Setup) -> list[list[int]]:
    """All components, in lists of those that lie over the same memory, as vLLM's groups may.

    The canary's tags are a component's own, so with the canary on none do.
    """
    overlaid = setup.owner == "host_only" and setup.verify == "off"
    alike: dict[object, list[int]] = {}
    for c, component in enumerate(setup.layout.components):
        buffers = tuple(replace(buffer, layer=0, name="") for buffer in component.buffers)
        kind = replace(component, name="", buffers=buffers) if overlaid else c
        alike.setdefault(kind, []).append(c)
    return list(alike.values())


def longest(setup: Setup) -> int:
    """No request can have this many tokens."""
    return setup.pages[0] * setup.layout.page_size + 1


def raw_page_bytes(setup: Setup) -> int:
    """What one page of every component takes on the host, unpacked."""
    return PLANES * sum(page.slice_bytes for page in PageFormat.of(host_layout(setup)))


def host_layout(setup: Setup, rank: int = 0) -> Layout:
    sharers = Sharers(2, rank) if setup.identical else ALONE
    return shared(stored_layout(setup.layout, setup.verify), sharers)


_MODES: tuple[Verify, ...] = ("off", "log", "raise")


def _chunked(layout: Layout) -> Layout:
    parts = [replace(c, chunked=c.window is not None) for c in layout.components]
    return replace(layout, components=parts)


def _draw_tuning(random: Random, slice_bytes: int) -> Tuning | None:
    """With the default, copies this small would never be staged, nor have several waves."""
    if random.random() < 0.25:
        return None
    return Tuning(
        stage_bytes=slice_bytes * random.choice((4, 16, 32, 64)),
        stages=random.choice((2, 3)),
        dma_bytes=slice_bytes * random.choice((1, 1, 2, 3)),
        wave_bytes=slice_bytes * random.choice((4, 16, 32, 64)),
    )


def _require_layout(layout: object) -> None:
    if not isinstance(layout, Layout):
        raise InvalidArgumentError(f"layout must be a Layout, got {type(layout).__name__}")
