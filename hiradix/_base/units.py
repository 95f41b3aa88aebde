"""Reading and printing counts, byte sizes and durations."""

import operator
import re
import sys
from fractions import Fraction
from numbers import Real
from typing import Any

from hiradix._base.errors import InvalidArgumentError

_SIZE = re.compile(r"\s*(\d{1,20}(?:\.\d{1,20})?)\s*(?:([kmgt])(i?))?b?\s*", re.I | re.A)
_DURATION = re.compile(r"\s*(\d{1,20}(?:\.\d{1,20})?)\s*([smhd]?)\s*", re.A)
_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}


def whole_number(
    value: Any, what: str, minimum: int = 0, error: type[Exception] = InvalidArgumentError
) -> int:
    """Return `value` as an int of at least `minimum`, or raise an error that names `what`."""
    try:
        number = operator.index(value)
    except TypeError:
        number = None
    if number is None or isinstance(value, bool) or number < minimum:
        raise error(f"{what} must be an integer of at least {minimum}, got {value!r}")
    return number


def parse_size(size: int | str, what: str) -> int:
    """Bytes from an integer or from text such as "64GiB" (powers of 1024) or "1.5 GB" (of 1000)."""
    if not isinstance(size, str):
        return whole_number(size, what)
    found = _SIZE.fullmatch(size)
    if found is None:
        raise InvalidArgumentError(f"{what} must be a size such as '64GiB', got {size!r}")
    number, prefix, binary = found.groups()
    power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
    return int(Fraction(number) * (1024 if binary else 1000) ** power)


def format_size(size: float) -> str:
    if size > sys.float_info.max:
        return "more than 1e+296 TiB"
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size < 1024:
            return f"{size:.4g} {unit}"
        size /= 1024
    return f"{size:.4g} TiB"


def parse_duration(value: object, name: str) -> float:
    """Seconds from a number, or from text such as "90", "90s", "15m", "12h" or "7d"."""
    seconds: Any = value
    if isinstance(value, str) and (found := _DURATION.fullmatch(value)):
        seconds = float(found[1]) * _SECONDS[found[2]]
    is_number = isinstance(seconds, Real) and not isinstance(seconds, bool)
    if not (is_number and 0 < seconds <= sys.float_info.max):
        raise InvalidArgumentError(
            f"{name} must be a time above 0, in seconds or such as '90s', '15m', '12h' or '7d', "
            f"got {value!r}"
        )
    return float(seconds)


def require_seconds(value: object, name: str) -> None:
    if isinstance(value, bool) or not isinstance(value, Real) or not float(value) >= 0:
        raise InvalidArgumentError(f"{name} must be a number of seconds, got {value!r}")
