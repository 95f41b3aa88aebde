"""The caches that the machine runs on: tiny, so that every pool is always under pressure."""

from __future__ import annotations

from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Literal, get_args

from hiradix._base.errors import InvalidArgumentError
from hiradix._base.geometry import Geometry
from hiradix._base.layout import Layout
from hiradix._base.options import CacheOptions, Eviction, Verify, one_of, require_type
from hiradix._base.plans.copies import PLANES
from hiradix._base.plans.host_pages import ALONE, PageFormat, Sharers, shared
from hiradix._base.units import whole_number
from hiradix._runtime.canary import stored_layout
from hiradix._transfer.cuda_copy_engine import Tuning
from hiradix._transfer.device.pools import resolve_device
from hiradix.testing._layouts import LAYOUTS

OwnerName = Literal["own", "engine", "host_only"]
OWNERS: tuple[OwnerName, ...] = get_args(OwnerName)
LONG_ANSWER = 1100
"""More tokens than a request's first page table has room for."""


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
    With `ttl`, prefixes expire as a rule moves the clock on.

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
    owner: OwnerName = "own"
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
    ttl: bool = False

    @cached_property
    def geometry(self) -> Geometry:
        return Geometry(self.layout)

    def __post_init__(self) -> None:
        require_type(self.layout, Layout, "layout")
        object.__setattr__(self, "device", str(resolve_device(self.device)))
        if len(self.pages) != (count := len(self.layout.components)):
            raise InvalidArgumentError(f"pages must have a count for each of {count} components")
        if self.owner == "own" and len({self.pages[c] for c in self.geometry.states}) > 1:
            raise InvalidArgumentError("under the owner 'own' all states have one count of slots")
        one_of(self.owner, OWNERS, "owner")
        if whole_number(self.ranks, "ranks", 1) > 2:
            raise InvalidArgumentError(f"ranks must be 1 or 2, got {self.ranks}")
        whole_number(self.chunks, "chunks", 1)
        CacheOptions(self.host_bytes, self.verify, self.pack, self.eviction)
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
        if self.ttl and self.pipeline and not self.span:
            raise InvalidArgumentError("a pipeline with a ttl needs a span")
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


def alike_components(setup: Setup) -> list[list[int]]:
    """Return the components in lists of those that lie over the same memory, as vLLM's may.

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
    """Return a number of tokens that no request can reach."""
    return setup.pages[0] * setup.layout.page_size + 1


def fits_long_answers(setup: Setup) -> bool:
    return longest(setup) > LONG_ANSWER + setup.layout.page_size


def raw_page_bytes(setup: Setup) -> int:
    """Return the bytes that one page of every component takes on the host, unpacked."""
    return PLANES * sum(page.slice_bytes for page in PageFormat.of(host_layout(setup)))


def host_layout(setup: Setup, rank: int = 0) -> Layout:
    sharers = Sharers(2, rank) if setup.identical else ALONE
    return shared(stored_layout(setup.layout, setup.verify), sharers)


def _chunked(layout: Layout) -> Layout:
    parts = [replace(c, chunked=c.window is not None) for c in layout.components]
    return replace(layout, components=parts)
