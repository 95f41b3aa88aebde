"""Keeps each model's KV under the identity that the model had when it computed that KV.

A cache has one owner, whose KV has the caller's own namespace and whose identity names the storage.
Any other model's identity is a part of its keys. All that changes here is under the cache's lock.
"""

from __future__ import annotations

import itertools
import logging
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from hiradix._base.errors import InvalidArgumentError
from hiradix._base.keys import Namespace, narrowed
from hiradix._library.cache import PrefixCache, context_of
from hiradix.integrations._identity import Identity, announce
from hiradix.integrations.transformers._glance import Glance, Scan, modules_in
from hiradix.integrations.transformers._model_identity import glance_at_identity, identity_of
from hiradix.integrations.transformers._models import require_fit

logger = logging.getLogger("hiradix")

_serials = itertools.count()


class Watch:
    """Follows one model for one cache, and keeps neither alive."""

    def __init__(self, base: Any, *, owner: bool) -> None:
        self.base, self._owner = weakref.ref(base), owner
        self.glance: Glance | None = None
        """The last glance at the whole model. It is replaced only by one that differs."""
        self.running = 0
        """How many calls of `generate` are running with this model."""
        self.key_label: str | None = None
        """The text that sets this model's keys apart from those of the cache's owner."""
        self._tag, self._flushes = "", 0
        self._identity: Identity | None = None
        self._announced: Identity | None = None
        self._identified: Glance | None = None
        """The model, without its adapters, that the storage's name or the key label stands for."""

    def identify(self, tag: str) -> str:
        """Take the identity anew. Every `flush(model=tag)` asks the owner for that too."""
        if (base := self.base()) is None:
            raise InvalidArgumentError("the model that this cache was made for is gone")
        self.glance = self._identified = None
        before = glance_at_identity(base)
        self._tag, self._identity = tag, identity_of(base, tag)
        if glance_at_identity(base) == before:  # Or else another thread has changed it meanwhile.
            self._identified = before
        return self._identity.name

    def follow(self, base: Any, cache: PrefixCache, glance: Glance) -> Glance:
        """Bring the cache in line with the model, as `glance` shows it.

        The returned object is `self.glance` for exactly as long as the cache stays in line.
        """
        context = context_of(cache)
        if not self._owner and self._flushes != context.flushes:
            # A flush is how the user tells of a change that no glance shows.
            self._flushes, self._identified, self.glance = context.flushes, None, None
        if self.glance is not None and self.glance == glance:
            return self.glance
        if self.running:  # Those calls go on with another model than they began with.
            context.drop_cached_kv()
        now = glance_at_identity(base)
        if now != self._identified or self.glance is None:
            require_fit(base, cache)
        if now != self._identified:
            self._start_anew(cache, now)
        self.announce(cache)
        self.glance = glance if self._identified == now else None
        return glance

    def announce(self, cache: PrefixCache) -> None:
        """Log an identity that is new."""
        storage = context_of(cache).storage
        if storage and storage.is_on and self._identity and self._identity != self._announced:
            announce(self._identity, storage, logger)
            self._announced = self._identity

    def _start_anew(self, cache: PrefixCache, now: Glance) -> None:
        context = context_of(cache)
        storage = context.storage
        if self._owner and self._identified is not None:
            context.drop_cached_kv()
        if self._owner and storage and storage.is_on:
            try:
                storage.rename(self._tag)  # It calls `identify`.
            except BaseException:
                self._identified = None  # An interrupt may have left storage with its old name.
                raise
        elif not self._owner and storage:
            self.key_label = self.identify("")  # The storage's name has the user's tag.
        else:
            self.key_label = None if self._owner else f"model {next(_serials)}"
            self._identified = now


class Witness:
    """Sees to it that what one call of `generate` keeps was computed by an unchanged model."""

    def __init__(self, watch: Watch, base: Any, cache: PrefixCache) -> None:
        self._watch, self._base, self._cache = watch, base, cache
        self._counted = False
        self._scan: Scan | None = None

    def begin(self) -> None:
        base, watch = self._base, self._watch
        self._scan = Scan(base.config, modules_in(base))
        self._glance, self._key_label = (
            watch.follow(base, self._cache, self._scan.glance),
            watch.key_label,
        )
        self._counted, watch.running = True, watch.running + 1

    def narrow(self, namespace: Namespace) -> Namespace:
        return namespace if self._key_label is None else narrowed(namespace, self._key_label)

    def confirm(self) -> None:
        """If the model has changed since the call began, its KV is neither hit nor stored."""
        context_of(self._cache).call(self._confirm)

    def end(self) -> None:
        self._watch.running -= self._counted
        self._scan = None  # Cycles may keep a witness alive, which must not keep old weights.

    def _confirm(self) -> None:
        context, unchanged = context_of(self._cache), False
        assert self._scan is not None
        try:
            # Another call may have seen a change that has been undone since.
            unchanged = self._watch.glance is self._glance and self._scan.holds()
        finally:
            if not unchanged and not context.closed:
                context.drop_cached_kv()


_watches: weakref.WeakKeyDictionary[PrefixCache, weakref.WeakKeyDictionary[Any, Watch]]
_watches = weakref.WeakKeyDictionary()


def set_owner(cache: PrefixCache, watch: Watch) -> None:
    _watches[cache] = weakref.WeakKeyDictionary({watch.base(): watch})


@contextmanager
def witnessed(base: Any, cache: PrefixCache) -> Iterator[Witness]:
    context = context_of(cache)
    witness = Witness(context.call(_watch_of, base, cache), base, cache)
    try:
        context.call(witness.begin)
        yield witness
    finally:
        context.call(witness.end)


def _watch_of(base: Any, cache: PrefixCache) -> Watch:
    """The model's watch for this cache. A cache that is not from `cache_for` belongs to its first
    model, unless it has storage, whose name then says nothing about any model."""
    if cache not in _watches and context_of(cache).storage is None:
        set_owner(cache, Watch(base, owner=True))
    watches = _watches.setdefault(cache, weakref.WeakKeyDictionary())
    return watches.setdefault(base, Watch(base, owner=False))
