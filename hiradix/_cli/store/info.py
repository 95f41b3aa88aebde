"""A store's objects and bytes, by tenant and by age."""

from __future__ import annotations

import math
import time
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from typing import Any

from rich.console import Console

from hiradix._base.plans.objects import TAG_DIGITS, tag
from hiradix._base.units import format_size
from hiradix._cli.display import table_of
from hiradix._cli.store.watched import Amount
from hiradix._storage.store import StoredObject

_HOUR, _DAY = 3600, 86400
_AGES = {
    "under 1h": _HOUR,
    "1h to 1d": _DAY,
    "1d to 7d": 7 * _DAY,
    "7d to 30d": 30 * _DAY,
    "over 30d": math.inf,
}
_LARGEST_SHOWN = 20


def summarize(items: Iterable[StoredObject], salts: Sequence[str]) -> dict[str, Any]:
    """The report for `--json`. The tenants with these salts are in it even if they have nothing."""
    now, limits, known = time.time(), list(_AGES.values()), {tag(salt): salt for salt in salts}
    tenants = defaultdict(Amount, {key: Amount() for key in known})
    ages = [Amount() for _ in range(len(limits) + 1)]
    for item in items:
        tenants[item.name[-2 * TAG_DIGITS : -TAG_DIGITS]].add(item)
        ages[-1 if item.used is None else bisect_right(limits, now - item.used)].add(item)
    by_size, unsalted = sorted(tenants.items(), key=lambda t: (-t[1].bytes, t[0])), tag(None)
    return {
        "objects": sum(age.objects for age in ages),
        "bytes": sum(age.bytes for age in ages),
        "tenants": [
            {"tag": key, "salt": known.get(key), "no_salt": key == unsalted, **asdict(amount)}
            for key, amount in by_size
        ],
        "ages": [{"age": a, **asdict(n)} for a, n in zip([*_AGES, "unknown"], ages, strict=True)],
    }


def show(report: dict[str, Any]) -> None:
    console = Console(markup=False, emoji=False, highlight=False)
    total = Amount(report["objects"], report["bytes"])
    console.print(f"{report['store']!r} has {total}.", soft_wrap=True)
    if tenants := _tenant_rows(report["tenants"]):
        console.print("", table_of(tenants, left=("tag", "tenant")))
    if ages := [{"last used": a["age"], **_figures([a])} for a in report["ages"] if a["objects"]]:
        console.print("", table_of(ages, left=("last used",)))


def _tenant_rows(tenants: list[dict[str, Any]]) -> list[dict[str, str]]:
    """A row for each large or named tenant, and one for all the others."""
    rows, others = [], []
    for place, tenant in enumerate(tenants):
        name = "no salt" * tenant["no_salt"] if tenant["salt"] is None else repr(tenant["salt"])
        if name or place < _LARGEST_SHOWN:
            rows.append({"tag": tenant["tag"], "tenant": name, **_figures([tenant])})
        else:
            others.append(tenant)
    if others:
        rows.append({"tag": "", "tenant": f"{len(others):,} more", **_figures(others)})
    return rows


def _figures(amounts: list[dict[str, Any]]) -> dict[str, str]:
    objects, size = (sum(amount[key] for amount in amounts) for key in ("objects", "bytes"))
    return {"objects": f"{objects:,}", "size": format_size(size)}
