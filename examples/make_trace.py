"""Writes a made-up chat trace in the Mooncake format, for `hiradix replay`.

    python examples/make_trace.py > examples/sample_trace.jsonl

Each conversation starts with one of a few system prompts and a document of its own, and each turn
adds an answer and a question. The figures are invented: they show the tool, not real traffic.
"""

import argparse
import json
from collections.abc import Iterator
from random import Random

BLOCK = 512
SYSTEM_PROMPTS = (700, 1600, 3100)


def requests(conversations: int, seed: int) -> Iterator[dict[str, object]]:
    random = Random(seed).random  # The one method whose results Python keeps stable.

    def between(low: int, high: int) -> int:
        """Small values are the most common."""
        fraction = random()
        return low + int((high - low) * fraction * fraction)

    turns = []
    for conversation in range(conversations):
        system = int(random() * len(SYSTEM_PROMPTS))
        time, length = int(random() * 1_800_000), SYSTEM_PROMPTS[system] + between(200, 40_000)
        for _ in range(between(1, 10)):
            answer = between(50, 1500)
            turns.append((time, conversation, system, length, answer))
            time += between(10_000, 900_000)
            length += answer + between(20, 2000)

    ids: dict[tuple[object, int], int] = {}
    for time, conversation, system, length, answer in sorted(turns):
        # A block is known by whose text it ends in, and where. So a last, partial block has an id
        # of its own, as it has in a trace of hashes.
        ends = (min(start + BLOCK, length) for start in range(0, length, BLOCK))
        blocks = [
            (f"system {system}" if end <= SYSTEM_PROMPTS[system] else conversation, end)
            for end in ends
        ]
        yield {
            "timestamp": time,
            "input_length": length,
            "output_length": answer,
            "hash_ids": [ids.setdefault(block, len(ids)) for block in blocks],
        }


def main() -> None:
    parser = argparse.ArgumentParser(description="Write a made-up chat trace to standard output.")
    parser.add_argument("--conversations", type=int, default=130)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    for request in requests(options.conversations, options.seed):
        print(json.dumps(request, separators=(",", ":")))


if __name__ == "__main__":
    main()
