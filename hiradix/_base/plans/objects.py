"""How a prefix is cut into stored objects, and what identifies each.

Resuming at a page needs a range of each component. Its objects are that range, cut at the
multiples of a span. With spans of 4 pages and a window of 7, to resume at page 14:

    FULL    | 0       | 4       | 8       | 12  |
    SWA                     |7| 8         | 12  |
    mark                                  |           some end lies in the span from page 12

So prefixes share their whole spans, and an end can be at any page.
"""

from __future__ import annotations

import hashlib
from itertools import pairwise
from typing import NamedTuple

from hiradix._base.geometry import Geometry
from hiradix._base.keys import TOKEN_BYTES, Key, Media, Namespace

TAG_DIGITS = 8
MARK = -1
"""The component of a mark: an object without pages that tells a search that a span has an end."""

# A span weighs two costs: each object takes a few calls that need the GIL, and each end writes half
# a span once more.
_SPAN_BYTES, _LONGEST_SPAN_TOKENS = 16 << 20, 256


class Object(NamedTuple):
    """A component's pages [start, end) in storage. `digest` stands for the whole prefix to `end`,
    and `tags` for its salt and its adapter."""

    component: int
    start: int
    end: int
    digest: bytes
    tags: str

    @property
    def pages(self) -> int:
        return self.end - self.start


def tag(name: str | bytes | None) -> str:
    return hashlib.sha256(_spell(name)).hexdigest()[:TAG_DIGITS]


def tags_covered(namespace: Namespace) -> str:
    """Return a pattern for the tags of all keys that the namespace covers, with `?` for a digit."""
    names = namespace.salt, namespace.adapter
    some = names != (None, None)
    return "".join("?" * TAG_DIGITS if name is None and some else tag(name) for name in names)


def span_pages(geometry: Geometry) -> int:
    """Return the pages of a span, at whose multiples objects are cut."""
    widest, pages = max(geometry.page_bytes[c] for c in geometry.paged), 1
    while pages * widest < _SPAN_BYTES and 2 * pages * geometry.page_size <= _LONGEST_SPAN_TOKENS:
        pages *= 2
    return pages


class Chain:
    """Names the objects of a key's first `pages`. A chain never changes, and can be pickled."""

    def __init__(self, key: Key, geometry: Geometry, span: int, pages: int) -> None:
        self.span, self._size = span, geometry.page_size
        self._rules = {c: rule for c, rule in enumerate(geometry.rules) if geometry.page_bytes[c]}
        self._tokens, self._media = key.tokens[: pages * self._size].tobytes(), key.media
        self._tags = tag(key.root[0]) + tag(key.root[1])
        self._digests = [*key.digests] or [hashlib.sha256(_spell(key.root)).digest()]
        """The digest of the prefix at each multiple of the span."""
        for page in range(len(self._digests) * span, pages + 1, span):
            self._digests.append(self._link(page - span, page))
        key.digests = self._digests

    def ranges(self, end: int) -> dict[int, range]:
        """Return the pages that resuming at `end` needs, of each component that has bytes."""
        return {c: range(rule.first_page(end * self._size), end) for c, rule in self._rules.items()}

    def objects(self, end: int) -> list[Object]:
        """Return all objects that resuming at `end` needs, by component and then by page."""
        return [item for c, pages in self.ranges(end).items() for item in self.cut(c, pages)]

    def cut(self, component: int, pages: range) -> list[Object]:
        inner = range(pages.start - pages.start % self.span + self.span, pages.stop, self.span)
        edges = pairwise((pages.start, *inner, pages.stop) if pages else ())
        return [
            Object(component, start, end, self._digest(end), self._tags) for start, end in edges
        ]

    def mark(self, end: int) -> Object:
        """Return the mark of the span in which this `end` lies."""
        start = (end - 1) // self.span * self.span
        return Object(MARK, start, start, self._digest(start), self._tags)

    def _digest(self, page: int) -> bytes:
        spans, rest = divmod(page, self.span)
        return self._link(page - rest, page) if rest else self._digests[spans]

    def _link(self, start: int, end: int) -> bytes:
        first, last = start * self._size, end * self._size
        media = tuple(m for m in self._media if first <= m.position < last)
        link = hashlib.sha256(self._digests[start // self.span] + _spell((last, media)))
        link.update(self._tokens[first * TOKEN_BYTES : last * TOKEN_BYTES])
        return link.digest()


def _spell(value: object) -> bytes:
    """Return bytes for the value that no other value's bytes equal or start with."""
    if isinstance(value, Media):
        value = (value.position, value.identity)
    if isinstance(value, tuple):
        return b"(%b)" % b"".join(map(_spell, value))
    if isinstance(value, str):
        return b"s" + _spell(value.encode(errors="surrogatepass"))
    if isinstance(value, bytes):
        return b"b%d:%b" % (len(value), value)
    return b"i%d;" % value if isinstance(value, int) else b"-"
