"""The options that the library, the servers and the replay share, and how any option is checked."""

from __future__ import annotations

import os
from collections.abc import Collection
from pathlib import Path
from typing import Any, Literal, TypeVar, get_args

from hiradix._base.errors import InvalidArgumentError
from hiradix._base.units import parse_duration, parse_size

Verify = Literal["off", "log", "raise"]
Eviction = Literal["learned", "lru"]
T = TypeVar("T")


class CacheOptions:
    """Checks the values that a user gave. A `pack` of None leaves that choice to hiradix."""

    def __init__(
        self,
        host_memory: int | str,
        verify: Verify = "off",
        pack: bool | None = None,
        eviction: Eviction = "learned",
        record: object = None,
        ttl: float | str | None = None,
    ) -> None:
        self.host_memory = parse_size(host_memory, "host_memory")
        self.verify: Verify = one_of(verify, get_args(Verify), "verify")
        self.pack = None if pack is None else as_bool(pack, "pack")
        self.eviction: Eviction = one_of(eviction, get_args(Eviction), "eviction")
        self.record = None if record is None else as_path(record, "record")
        self.ttl = None if ttl is None else parse_duration(ttl, "ttl")


def one_of(given: Any, choices: Collection[T], name: str) -> T:
    if given not in (listed := list(choices)):
        names = f"{', '.join(map(repr, listed[:-1]))} or {listed[-1]!r}"
        raise InvalidArgumentError(f"{name} must be {names}, got {given!r}")
    return listed[listed.index(given)]


def as_bool(given: object, name: str) -> bool:
    if not isinstance(given, bool):
        raise InvalidArgumentError(f"{name} must be true or false, got {given!r}")
    return given


def require_type(given: object, kind: type, name: str) -> None:
    if not isinstance(given, kind):
        raise InvalidArgumentError(f"{name} must be a {kind.__name__}, got {type(given).__name__}")


def as_path(given: object, name: str) -> Path:
    text = os.fspath(given) if isinstance(given, os.PathLike) else given
    if not isinstance(text, str) or not text or "\0" in text:
        raise InvalidArgumentError(f"{name} must be the path of a file, got {given!r}")
    return Path(os.path.expanduser(text))
