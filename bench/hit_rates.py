"""Hit rates and bytes copied of hiradix, SGLang and vLLM on whole traces. See docs/hit-rates.md.

Each row is stored as it ends. A peer's row that is stored is kept, and hiradix's are run again.
"""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from caches import NAMES, Case, open_cache, version_of

from hiradix._base.errors import HiradixError
from hiradix._base.units import format_size
from hiradix.replay import Replayer, Setting, Trace

RESULTS = Path(__file__).with_suffix(".json")
CASES = (
    Case(host_ratio=4),
    Case(host_ratio=0),
    Case(host_ratio=1),
    Case(host_ratio=16),
    Case(host_ratio=4, swa_layers=1, window=128),
)
_IDENTITY = ("trace", "requests", "layers", "window", "host_ratio", "cache", "write_policy")

Row = dict[str, Any]


def variants(name: str, case: Case) -> Iterator[Case]:
    if name == "sglang" and case.host_ratio:
        yield from (replace(case, write_policy=p) for p in ("write_back", "write_through"))
    elif name == "hiradix" or not case.host_ratio:
        yield case


def measure(name: str, case: Case, trace: Trace) -> Row:
    setting = Setting(case.layout(), device_tokens=case.device_tokens, chunk=case.chunk)
    setting = replace(setting, host_memory=int(case.host_ratio * setting.device_bytes))
    lengths = list(map(len, trace))
    if name == "hiradix":
        replayer = Replayer(setting)
        hits = sum(map(replayer.serve, trace))
        copied = replayer.finish()["bytes_copied"]
    else:
        with open_cache(name, replace(case, longest=max(case.longest, max(lengths) + 1))) as cache:
            hits = sum(map(cache.serve, trace))
        copied = cache.copied
    return {
        "version": version_of(name),
        "hit_rate": round(hits / sum(lengths), 5),
        "device_bytes": setting.device_bytes,
        **copied,
    }


def identity(row: Row) -> tuple[Any, ...]:
    return tuple("" if row[key] is None else row[key] for key in _IDENTITY)


def load(path: Path) -> dict[tuple[Any, ...], Row]:
    return {identity(row): row for row in json.loads(path.read_text())} if path.exists() else {}


def store(path: Path, row: Row) -> None:
    rows = load(path) | {identity(row): row}
    draft = path.with_suffix(".tmp")  # An interrupted run must not lose the rows before it.
    draft.write_text("[\n" + ",\n".join(json.dumps(rows[key]) for key in sorted(rows)) + "\n]\n")
    draft.replace(path)


def describe(row: Row) -> str:
    cache = f"{row['cache']} {row['write_policy'] or ''}"
    return (
        f"{row['trace']:<14}{row['layers']} window {row['window']:<5} host {row['host_ratio']:>2}x"
        f"  {cache:<21}{row['hit_rate']:>7.2%}  to host {format_size(row['to_host']):>10}"
        f"  to device {format_size(row['to_device']):>10}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", nargs="+", type=Path, help="Mooncake-format traces")
    parser.add_argument("--caches", nargs="+", choices=NAMES, default=NAMES)
    parser.add_argument("--results", type=Path, default=RESULTS, help="the file that stores rows")
    parser.add_argument("--block-size", type=int, help="if the traces do not settle it")
    parser.add_argument("--limit", type=int, help="only the first requests of each trace")
    parser.add_argument("--again", action="store_true", help="run the peers' stored rows too")
    options = parser.parse_args()
    traces = [
        Trace(path, block_size=options.block_size, limit=options.limit) for path in options.traces
    ]
    runs = (
        (trace, name, variant)
        for case in CASES
        for trace in traces
        for name in options.caches
        for variant in variants(name, case)
    )
    for trace, name, case in runs:
        row: Row = {
            "trace": trace.path.name.partition(".json")[0],
            "requests": len(trace),
            "layers": f"1:{case.swa_layers}",
            "window": case.window,
            "host_ratio": case.host_ratio,
            "cache": name,
            "write_policy": case.write_policy,
        }
        stored = load(options.results).get(identity(row))
        if stored is None or name == "hiradix" or options.again:
            store(options.results, stored := row | measure(name, case, trace))
        print(describe(stored), flush=True)


if __name__ == "__main__":
    try:
        main()
    except HiradixError as error:
        sys.exit(str(error))
