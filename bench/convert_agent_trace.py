"""Turns kv-cache-tester's conversations into one Mooncake-format trace. See docs/hit-rates.md.

The source has a clock and block ids for each conversation. This puts the conversations on one
clock, and gives each ids of its own. Subagents' requests are left out.
"""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import Any

BLOCK = 64
REQUESTS = 40
SECONDS_BETWEEN_STARTS = 10.0
LONGEST_PAUSE = 300.0
LONGEST_PROMPT = 250_000

Row = dict[str, Any]


def convert(conversation: Any, start: float, fresh: Iterator[int]) -> Iterator[Row]:
    if (block := conversation["block_size"]) != BLOCK:
        raise ValueError(f"its blocks have {block} tokens, not {BLOCK}")
    # A subagent's entry has requests of its own, and no ids.
    requests = [request for request in conversation["requests"] if request.get("hash_ids")]
    ids: dict[int, int] = {}
    clock, previous = start, 0.0
    for request in requests[:REQUESTS]:
        clock += min(max(request["t"] - previous, 0.0), LONGEST_PAUSE)
        previous = request["t"]
        for local in request["hash_ids"]:
            if local not in ids:
                ids[local] = next(fresh)
        if (length := BLOCK * len(request["hash_ids"])) <= LONGEST_PROMPT:
            yield {
                "timestamp": int(clock * 1000),
                "input_length": length,
                "output_length": request["out"],
                "hash_ids": [ids[local] for local in request["hash_ids"]],
            }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="the folder `traces` of kv-cache-tester")
    parser.add_argument("--conversations", type=int, default=120, help="default: the first 120")
    options = parser.parse_args()
    if options.conversations < 1:
        parser.error("--conversations must be at least 1")
    paths = sorted(options.folder.glob("*.json"))[: options.conversations]
    if len(paths) < options.conversations:
        parser.error(f"{options.folder} has {len(paths)} .json files, not {options.conversations}")

    rows: list[Row] = []
    fresh = count()
    for number, path in enumerate(paths):
        try:
            rows += convert(json.loads(path.read_bytes()), number * SECONDS_BETWEEN_STARTS, fresh)
        except KeyError as error:
            sys.exit(f"{path} is no conversation of kv-cache-tester: it lacks {error}")
        except (OSError, ValueError, TypeError, AttributeError) as error:
            sys.exit(f"{path} is no conversation of kv-cache-tester: {error}")
    rows.sort(key=lambda row: row["timestamp"])
    sys.stdout.writelines(json.dumps(row, separators=(",", ":")) + "\n" for row in rows)


if __name__ == "__main__":
    main()
