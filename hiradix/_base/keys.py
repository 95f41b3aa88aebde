"""What identifies KV: a namespace, token ids, and the media behind placeholder tokens."""

from __future__ import annotations

import copy
import struct
from array import array as packed
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from hiradix._base.errors import InvalidArgumentError
from hiradix._base.units import whole_number

Tokens: TypeAlias = NDArray[np.int64]
TokensLike: TypeAlias = Any
"""A list or tuple of ints, or a one-dimensional integer array or tensor."""

TOKEN_BYTES = 8
PLACEHOLDER = -1
"""Stands in a step for a generated token whose id is given only when the step is committed."""


def _plain(name: str | bytes) -> str | bytes:
    """Return a plain str or bytes, as a subclass may compare, hash and print inconsistently."""
    return str.__str__(name) if isinstance(name, str) else bytes.__bytes__(name)


@dataclass(frozen=True)
class Media:
    """An image or a sound whose placeholder tokens start at `position`.

    `identity` must differ whenever the content does: use a cryptographic digest.
    """

    position: int
    identity: str | bytes

    def __post_init__(self) -> None:
        object.__setattr__(self, "position", whole_number(self.position, "a media position"))
        if not isinstance(self.identity, str | bytes):
            raise InvalidArgumentError(
                f"a media identity must be str or bytes, got {type(self.identity).__name__}"
            )
        object.__setattr__(self, "identity", _plain(self.identity))


@dataclass(frozen=True)
class Namespace:
    """Requests share KV only if `salt` and `adapter` are equal, and only up to the first of
    their `media` that differs."""

    salt: str | bytes | None = None
    adapter: str | bytes | None = None
    media: Sequence[Media] = ()

    def __post_init__(self) -> None:
        for name, value in (("salt", self.salt), ("adapter", self.adapter)):
            if not isinstance(value, str | bytes | None):
                raise InvalidArgumentError(
                    f"{name} must be str, bytes or None, got {type(value).__name__}"
                )
            if value is not None:
                object.__setattr__(self, name, _plain(value))
        if not isinstance(self.media, Sequence) or not all(
            isinstance(item, Media) for item in self.media
        ):
            raise InvalidArgumentError("media must be a sequence of Media objects")
        object.__setattr__(self, "media", tuple(sorted(self.media, key=lambda m: m.position)))


def covers(namespace: Namespace, root: tuple[Any, ...]) -> bool:
    """Whether a flush of the namespace reaches the keys with this root.

    A salt or an adapter of None stands for any, unless both are None.
    """
    names = namespace.salt, namespace.adapter
    if names == (None, None):
        return root[:2] == names
    return all(name in (None, theirs) for name, theirs in zip(names, root, strict=False))


def narrowed(namespace: Namespace, identity: str | bytes) -> Namespace:
    """Return the namespace for KV that also depends on `identity` from its first token on.

    The identity counts as media at position 0. Unlike another salt or adapter, that leaves the KV
    within reach of a flush of the given namespace.
    """
    return replace(namespace, media=(Media(0, identity), *namespace.media))


_DEFAULT = Namespace()
_NO_HASHES: NDArray[np.int64] = np.empty(0, np.int64)


def as_tokens(tokens: TokensLike, least: int = 0) -> Tokens:
    """Return token ids as a contiguous int64 array, which may share the argument's memory."""
    if (array := _from_small_ints(tokens)) is None:
        require_valid(array := as_unchecked_tokens(tokens), 0, least)
    return array


def as_unchecked_tokens(tokens: TokensLike) -> Tokens:
    """Do as `as_tokens` does but leave the values unchecked, for the caller to check later."""
    if not isinstance(tokens, list | tuple | range):
        return _from_array(tokens)
    if (array := _from_small_ints(tokens)) is not None:
        return array
    try:
        return np.frombuffer(struct.Struct(f"{len(tokens)}q").pack(*tokens), np.int64)
    except (struct.error, OverflowError, TypeError) as error:
        raise InvalidArgumentError(
            f"token ids must be a flat list of 64-bit integers: {error}"
        ) from None


def require_valid(tokens: Tokens, start: int = 0, least: int = 0) -> None:
    rest = tokens[start:]
    if len(rest) and rest[rest.argmin()] < least:  # `min` takes several times as long to start.
        index = int(np.argmax(tokens < least))
        raise InvalidArgumentError(f"token id {tokens[index]} at index {index} is negative")


def _from_small_ints(tokens: TokensLike) -> Tokens | None:
    """Convert the usual input, a list of valid 32-bit ids, or return None for any other."""
    if type(tokens) is not list:
        return None
    try:
        (ids := packed("I")).fromlist(tokens)  # A quarter faster than the constructor.
    except (OverflowError, TypeError):
        return None
    return np.frombuffer(ids, np.uintc).astype(np.int64)


def _from_array(tokens: TokensLike) -> Tokens:
    try:
        array = np.asarray(tokens.detach().cpu() if hasattr(tokens, "detach") else tokens)
    except (TypeError, ValueError) as error:
        raise InvalidArgumentError(f"token ids must be integers: {error}") from None
    if array.ndim != 1 or (array.dtype.kind not in "iu" and array.size):
        raise InvalidArgumentError(
            "token ids must be a one-dimensional sequence of integers, got "
            f"{type(tokens).__name__} of shape {array.shape} and type {array.dtype}"
        )
    return np.ascontiguousarray(array, np.int64)


class Key:
    """A growing token sequence in a namespace.

    A draft's KV at a position may also depend on the `lookahead` tokens after it. Each position
    is then named by the last token that it depends on, and the first tokens join the root:

        sequence   a b c d e
        root       a
        tokens     b c d e       at positions 0 to 3
    """

    __slots__ = ("_buffer", "borrowed", "digests", "hashes", "lookahead", "media", "root", "tokens")

    def __init__(
        self, tokens: Tokens, namespace: Namespace | None = None, lookahead: int = 0
    ) -> None:
        if namespace is None:
            namespace = _DEFAULT
        elif not isinstance(namespace, Namespace):
            raise InvalidArgumentError(
                f"namespace must be a Namespace, got {type(namespace).__name__}"
            )
        self.root: tuple[Any, ...] = (namespace.salt, namespace.adapter)
        self.media, self.lookahead = tuple(namespace.media), lookahead
        if lookahead:
            early = self.media_in(0, lookahead)
            self.root += (tokens[:lookahead].tobytes(), early)
            later = self.media[len(early) :]
            self.media = tuple(Media(m.position - lookahead, m.identity) for m in later)
            tokens = tokens[lookahead:]
        self.tokens = self._buffer = tokens
        self.borrowed = True  # Whether the caller may have this memory too.
        self.hashes = _NO_HASHES  # The canary's hash of each page, as far as it has needed them.
        self.digests: Sequence[bytes] = ()  # Storage's digest of each span, likewise.

    def copy(self) -> Key:
        other: Key = copy.copy(self)
        other.tokens = other._buffer = self.tokens.copy()
        return other

    def own_tokens(self, start: int) -> None:
        """Stop sharing memory that the caller may change. Tokens before `start` are given up."""
        if self.borrowed:
            shared, self._buffer = self.tokens, np.empty_like(self.tokens)
            self._buffer[start:] = shared[start:]
            self.tokens = self._buffer

    def extend(self, tokens: Sequence[int]) -> None:
        old, new = len(self.tokens), len(self.tokens) + len(tokens)
        if new > len(self._buffer):
            self._buffer = np.empty(2 * new, np.int64)
            self._buffer[:old] = self.tokens
        if tokens:
            self._buffer[old:new] = tokens
            self.tokens = self._buffer[:new]

    def media_in(self, start: int, end: int) -> tuple[Media, ...]:
        return self.media and tuple(m for m in self.media if start <= m.position < end)
