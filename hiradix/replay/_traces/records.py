"""Reads the fields of a record, one JSON object of a trace. A bad field raises `ValueError`."""

from __future__ import annotations

import hashlib
import json
import math
import reprlib
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from itertools import pairwise
from typing import Any, TypeAlias, TypeVar

from hiradix._base.keys import Namespace

MAX_TOKENS = 1 << 24

Record: TypeAlias = dict[str, Any]
_T = TypeVar("_T")
_EXACT_FLOATS = 1 << 53
_KINDS = {dict: "an object", list: "a list", str: "text", bool: "true or false"}
_SALTS = ("model", "cache_salt", "extra_key")
_ADAPTERS = ("lora_path", "lora_name", "lora_id", "lora_request")
_MEDIA = ("image_data", "audio_data", "video_data", "multi_modal_data")
NAMESPACE_KEYS = _SALTS + _ADAPTERS + _MEDIA


class _Repeating(Record):
    """An object in which keys appear twice. That is a fault only if such a key is read."""

    twice: set[str]


def from_pairs(pairs: list[tuple[str, Any]]) -> Record:
    if len(record := dict(pairs)) < len(pairs):
        record = _Repeating(record)
        keys = sorted(key for key, _ in pairs)
        record.twice = {a for a, b in pairwise(keys) if a == b}
    return record


def get(record: Record, *keys: str) -> Any:
    """Returns the first of these fields that is there and not null, or else None."""
    for key in keys:
        if isinstance(record, _Repeating) and key in record.twice:
            raise ValueError(f"{key} appears twice")
        if (value := record.get(key)) is not None:
            return value
    return None


def need(record: Record, *keys: str) -> Any:
    if (value := get(record, *keys)) is None:
        null = any(key in record for key in keys)
        raise ValueError(f"{' or '.join(keys)} is {'null' if null else 'missing'}")
    return value


@contextmanager
def within(prefix: str) -> Iterator[None]:
    """Puts `prefix` before the cause of an error, to say where in the record the field is."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{prefix}{error}") from None


def of_kind(value: Any, kind: type[_T], what: str) -> _T:
    if not isinstance(value, kind):
        raise ValueError(f"{what} must be {_KINDS[kind]}, got {show(value)}")
    return value


def optional(record: Record, key: str, default: _T) -> _T:
    """Returns a field, which must be of the same kind as its default."""
    return default if (value := get(record, key)) is None else of_kind(value, type(default), key)


def integer(value: Any, what: str) -> int:
    if type(value) is int:
        return value
    if type(value) is not float or not value.is_integer():
        raise ValueError(f"{what} must be a whole number, got {show(value)}")
    if abs(value) >= _EXACT_FLOATS:
        raise ValueError(f"{what} is the float {value}, too large to be exact: write an integer")
    return int(value)


def integers(value: Any, what: str) -> list[int]:
    if set(map(type, items := of_kind(value, list, what))) <= {int}:
        return items
    return [integer(item, f"{what}[{index}]") for index, item in enumerate(items)]


def bounded(
    record: Record, key: str, least: int, most: int = MAX_TOKENS, *, default: int | None = None
) -> int:
    """Returns a field that is a whole number. Without a `default`, it must be there."""
    if default is not None and get(record, key) is None:
        return default
    if not least <= (value := integer(need(record, key), key)) <= most:
        raise ValueError(f"{key} must be from {least} to {most:,}, got {show(value)}")
    return value


def number(value: Any, what: str) -> float:
    if not (type(value) is int or (type(value) is float and math.isfinite(value))):
        raise ValueError(f"{what} must be a number, got {show(value)}")
    return float(min(max(value, -sys.float_info.max), sys.float_info.max))


def moment(value: Any, what: str) -> float:
    """Reads a time: a number, in quotes or not, or an ISO 8601 time, which counts as seconds."""
    if not isinstance(value, str):
        return number(value, what)
    with suppress(ValueError):
        return number(float(value), what)
    with suppress(ValueError):
        time = datetime.fromisoformat(value)
        return time.replace(tzinfo=time.tzinfo or UTC).timestamp()
    raise ValueError(f"{what} must be a number or an ISO 8601 time, got {show(value)}")


def show(value: Any) -> str:
    if isinstance(value, dict | list):
        return "an object" if isinstance(value, dict) else "a list"
    return json.dumps(value) if value is None or type(value) is bool else reprlib.repr(value)


def namespace_of(fields: Record) -> Namespace | None:
    """Returns a request's namespace. Its names are JSON, so different fields never share one."""
    if fields.keys().isdisjoint(NAMESPACE_KEYS):  # Most records have none, and this is quicker.
        return None
    salts, adapters, media = (_given(fields, keys) for keys in (_SALTS, _ADAPTERS, _MEDIA))
    if media:  # The log does not say which tokens stand for the media.
        salts["media"] = digest(media)
    if not (salts or adapters):
        return None
    salt, adapter = (json.dumps(d, sort_keys=True) if d else None for d in (salts, adapters))
    return Namespace(salt, adapter)


def _given(fields: Record, keys: tuple[str, ...]) -> Record:
    return {key: value for key in keys if (value := get(fields, key)) not in (None, [], {})}


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
