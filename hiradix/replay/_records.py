"""One line of a Mooncake-format trace. A bad line raises `ValueError` with the cause."""

from __future__ import annotations

import json
import math
import re
import reprlib
from typing import Any, NamedTuple

import numpy as np

MAX_TOKENS = 1 << 24
MAX_DEPTH = 64

_KEYS = ("timestamp", "input_length", "output_length", "hash_ids")
_EXACT_FLOATS = 1 << 53
_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"?')  # Possessive, so an open quote costs one pass.
_DEPTH_STEP = np.zeros(256, np.int8)
_DEPTH_STEP[list(b"[{")], _DEPTH_STEP[list(b"]}")] = 1, -1


class Record(NamedTuple):
    timestamp: float | None
    length: int
    ids: list[int]


class _Pairs(list[tuple[str, Any]]):
    """A JSON object with its repeated keys, which a dict would hide."""


_DECODER = json.JSONDecoder(object_pairs_hook=_Pairs)


def parse_record(line: str) -> Record:
    fields = _fields(line)
    for key in ("input_length", "hash_ids"):
        if key not in fields:
            raise ValueError(f"{key} is missing")
    length = _integer(fields["input_length"], "input_length")
    if not 1 <= length <= MAX_TOKENS:
        raise ValueError(f"input_length must be from 1 to {MAX_TOKENS:,}, got {_show(length)}")
    if (output := fields.get("output_length")) is not None and (
        _integer(output, "output_length") < 0
    ):
        raise ValueError(f"output_length must not be negative, got {_show(output)}")
    time = fields.get("timestamp")
    if not (time is None or type(time) is int or (type(time) is float and math.isfinite(time))):
        raise ValueError(f"timestamp must be a number, got {_show(time)}")
    ids = fields["hash_ids"]
    if type(ids) is not list:
        raise ValueError(f"hash_ids must be a list, got {_show(ids)}")
    if not 1 <= len(ids) <= length:
        raise ValueError(f"{len(ids):,} hash_ids cannot cover an input_length of {length:,}")
    if set(map(type, ids)) != {int}:
        ids = [_integer(id_, f"hash_ids[{index}]") for index, id_ in enumerate(ids)]
    return Record(time, length, ids)


def _fields(line: str) -> dict[str, Any]:
    if not (start := line.lstrip()[:20]).startswith("{"):
        hint = "; for a JSON array, use jq -c '.[]'" if start.startswith("[") else ""
        raise ValueError(f"not one JSON object a line (this one starts with {start!r}{hint})")
    if line.count("[") + line.count("{") > MAX_DEPTH:
        outside = np.frombuffer(_STRING.sub("", line).encode(), np.uint8)
        if _DEPTH_STEP[outside].cumsum(dtype=np.int32).max(initial=0) > MAX_DEPTH:
            raise ValueError(f"nested more than {MAX_DEPTH} deep")
    try:
        pairs = _DECODER.decode(line)
    except json.JSONDecodeError as error:
        raise ValueError(
            f"not one JSON object a line ({error.msg.removesuffix(' at')} at column {error.colno})"
        ) from None
    except ValueError:
        raise ValueError("a number has too many digits") from None
    fields = {}
    for key, value in pairs:
        if key in fields:
            raise ValueError(f"{key} appears twice")
        if key in _KEYS:
            fields[key] = value
    return fields


def _integer(value: Any, what: str) -> int:
    if type(value) is int:
        return value
    if type(value) is not float or not value.is_integer():
        raise ValueError(f"{what} must be a whole number, got {_show(value)}")
    if abs(value) >= _EXACT_FLOATS:
        raise ValueError(f"{what} is the float {value}, too large to be exact: write an integer")
    return int(value)


def _show(value: Any) -> str:
    if isinstance(value, list):
        return "an object" if isinstance(value, _Pairs) else "a list"
    return json.dumps(value) if value is None or type(value) is bool else reprlib.repr(value)
