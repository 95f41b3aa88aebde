"""Draws the cache of each episode, so that even a short run meets every feature."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from random import Random

from hiradix._base.geometry import Geometry
from hiradix._base.layout import Layout
from hiradix._base.options import Verify, require_type
from hiradix._base.plans.copies import PLANES
from hiradix._base.plans.host_pages import PageFormat
from hiradix._runtime.canary import stored_layout
from hiradix._transfer.cuda_copy_engine import Tuning
from hiradix.testing._layouts import LAYOUTS, draw_odd_layout
from hiradix.testing._setups import (
    LONG_ANSWER,
    OWNERS,
    OwnerName,
    Setup,
    alike_components,
    fits_long_answers,
)

_MODES: tuple[Verify, ...] = ("off", "log", "raise")
_NARROW_BYTES = 256  # A layout with more bytes for each token would make long answers slow.
_TRIES = 200  # A user's layouts may allow no cache of some theme.
# The number of themes shares no factor with that of the owners, so each owner meets each theme.
_THEMES: tuple[Callable[[Setup], object], ...] = (
    lambda setup: setup.span,
    lambda setup: setup.geometry.states,
    lambda setup: setup.pack and setup.host_bytes,
    lambda setup: setup.identical,
    lambda setup: setup.faults,
    lambda setup: setup.queues and setup.host_bytes,
    fits_long_answers,
)


def draw_episode(
    number: int, layouts: Sequence[Layout] | None, random: Random, device: str, owner: OwnerName
) -> Setup:
    """Draw a setup of the episode's theme. Without `layouts`, one layout in four has odd sizes."""
    for _ in range(_TRIES):
        if layouts is None and random.random() < 0.25:
            layout = draw_odd_layout(random)
        else:
            layout = random.choice(layouts or list(LAYOUTS.values()))
        setup = draw_setup(layout, random, device, owner)
        if _THEMES[number % len(_THEMES)](setup):
            break
    return setup


def draw_setup(
    layout: Layout, random: Random, device: str = "cpu", owner: OwnerName | None = None
) -> Setup:
    """Draw pools of a few windows, a host of up to six times their size, and any options."""

    def chance(share: float) -> bool:
        return random.random() < share

    require_type(layout, Layout, "layout")
    owner, pages = owner or random.choice(OWNERS), _draw_pages(layout, random)
    pipeline = owner != "host_only" and chance(0.12)
    faults = not pipeline and chance(0.35)
    # Damage needs the canary, so it is on more often where faults strike.
    verify = random.choice(_MODES if faults else _MODES[:1] * 6 + _MODES)
    formats = PageFormat.of(stored_layout(layout, verify))
    slices = [page.slice_bytes for page in formats]
    pools = PLANES * sum(count * size for count, size in zip(pages, slices, strict=True))
    host = int(pools * random.choice((1, 2, 4, 0.1, 0.3, 0.6, 1.5, 3, 6, 0)))
    chunks, ranks = random.choice((1, 1, 1, 2, 3, 5)), 1 + (pipeline or chance(0.12))
    if host or owner == "host_only":
        host = max(host, chunks * PLANES * sum(slices))
    setup = Setup(
        layout,
        pages,
        host,
        verify=verify,
        # An adopted model without FULL layers gets millions of FULL pages.
        adopt=chance(0.3) and bool(layout.components[0].buffers),
        faults=faults,
        device=device,
        tuning=None if device == "cpu" else _draw_tuning(random, max(slices)),
        pack=not pipeline and any(page.kinds for page in formats) and chance(0.9),
        owner=owner,
        ranks=ranks,
        chunks=chunks,
        jitter=chance(0.5),
        bigrams=owner == "engine" and chance(0.3),
        pipeline=pipeline,
        chunked=owner == "host_only" and chance(0.25),
        identical=ranks == 2 and host > 0 and chance(0.35),
        span=random.choice((1, 2, 4)) if host and chance(0.25) else 0,
        record=chance(0.4),
        eviction="lru" if chance(0.15) else "learned",
        eager=chance(0.65),
        queues=chance(0.3),
    )
    # Components that lie over the same memory take their pages from one pool.
    pooled = {c: sum(pages[m] for m in some) for some in alike_components(setup) for c in some}
    ttl = chance(0.3) and bool(setup.span or not pipeline)
    return replace(setup, pages=tuple(pooled[c] for c in range(len(pages))), ttl=ttl)


def _draw_pages(layout: Layout, random: Random) -> tuple[int, ...]:
    geometry = Geometry(layout)
    windows = [layout.pages_for(layout.components[c].window or 0) for c in geometry.windows]
    unit = max([3, *windows])
    full = random.randint(2 * unit, 4 * unit + 12)
    swa = [random.randint(w + 2, max(3 * w + 6, full)) for w in windows]
    full *= random.choice((1, 1, 1, 1, 1, 3))
    if random.random() < 0.03 and sum(layout.page_bytes) <= _NARROW_BYTES * layout.page_size:
        full, swa = full + layout.pages_for(LONG_ANSWER), [n + layout.pages_for(64) for n in swa]
    # The slots range from room for one request's states to room for many snapshots.
    slots = random.choice((4, 5, 7, 9, 12, 14, 18, 30))
    return full, *swa, *[slots] * len(geometry.states)


def _draw_tuning(random: Random, slice_bytes: int) -> Tuning | None:
    """Draw small sizes, or such small copies would use no staging buffer and have one wave."""
    if random.random() < 0.25:
        return None
    return Tuning(
        staging_bytes=slice_bytes * random.choice((4, 16, 32, 64)),
        staging_buffers=random.choice((2, 3)),
        dma_bytes=slice_bytes * random.choice((1, 1, 2, 3)),
        wave_bytes=slice_bytes * random.choice((4, 16, 32, 64)),
    )
