"""The trace that a cache records, held against the requests that the machine has made."""

from __future__ import annotations

import json
import tempfile
from pathlib import Path
from typing import Any

from hiradix._base.keys import Namespace
from hiradix.testing import _oracle as oracle
from hiradix.testing._model import Client
from hiradix.testing._oracle import require, require_equal
from hiradix.testing._setups import Setup


class Tape:
    """Checks a rank's recording. Each rank has its own `path`, and only the first may write."""

    def __init__(self, setup: Setup, rank: int) -> None:
        self._setup, self._rank = setup, rank
        self._folder = tempfile.TemporaryDirectory() if setup.record else None
        self.path = Path(self._folder.name, "trace.jsonl") if self._folder else None
        self._lives: dict[int, list[Client]] = {}
        self._flushes = 0
        self._waiting: dict[tuple[object, ...], int] = {}
        self._waited: dict[int, int] = {}

    def note_wait(self, order: int | None, prompt: list[int], namespace: Namespace) -> None:
        """Note that a prompt begins to wait. If the cache records, `order` is its next number."""
        if order is not None:
            self._waiting.setdefault(self._identity(prompt, namespace), order)

    def note(self, order: int | None, client: Client) -> None:
        """Note that a client has been admitted. If the cache records, `order` is its number."""
        if order is not None:
            self._lives.setdefault(order, []).append(client)
            arrival = self._waiting.pop(self._identity(client.prompt, client.namespace), order)
            self._waited.setdefault(order, order - arrival)

    def note_flush(self) -> None:
        self._flushes += bool(self._lives)

    def check(self, requests: int, interrupts: int) -> None:
        """Check the trace of a closed cache. Each interrupt may cost one of `requests` its line."""
        if self.path is None:
            return
        require_equal(self.path.exists(), self._rank == 0, "record", "whether the rank wrote")
        if self._rank:
            return
        header, *lines = map(json.loads, self.path.read_text().splitlines())
        if interrupts and lines[:1] == [header]:  # To a replay that is a run without requests.
            del lines[0]
        require(all("order" in line for line in lines), "record", "a header follows a request")
        by_order = {line["order"]: line for line in lines if "flush" not in line}
        require_equal(len({line["order"] for line in lines}), len(lines), "record", "the orders")
        require(len(lines) - len(by_order) >= self._flushes, "record", "a flush is missing")
        require(abs(len(by_order) - requests) <= interrupts, "record", "a line for each request")
        pairs: set[tuple[int, int]] = set()
        for order, lives in self._lives.items():
            if line := by_order.get(order):
                pairs.update(self._blocks(line, lives, header["block_size"]))
                if not interrupts:
                    require_equal(line.get("waited", 0), self._waited[order], "record", "a wait")
        ids, prefixes = ({pair[i] for pair in pairs} for i in range(2))
        require(len(ids) == len(pairs) == len(prefixes), "record", "ids do not stand for prefixes")

    def close(self) -> None:
        if self._folder:
            self._folder.cleanup()

    def _identity(self, prompt: list[int], namespace: Namespace) -> tuple[object, ...]:
        """With bigrams the last token is yet to be sampled, so the cache is not given it."""
        return namespace, *prompt[: len(prompt) - self._setup.bigrams]

    def _blocks(
        self, line: dict[str, Any], lives: list[Client], block: int
    ) -> list[tuple[int, int]]:
        """Check a line, and pair each id with the oracle's name for the prefix of its block."""
        first, last, ahead = lives[0], lives[-1], self._setup.bigrams
        total, size = line["input_length"] + line["output_length"], self._setup.layout.page_size
        require_equal(line["input_length"], len(first.prompt), "record", "a prompt's length")
        require_equal(len(line["hash_ids"]), total // block, "record", "the number of ids")
        hints = {name: line[name] for name in ("priority", "keep") if name in line}
        if self._setup.owner == "own":
            require_equal(hints, dict(first.arrival.hints), "record", "the hints")
        tokens = max(last.prompt, last.tokens, last.told, key=len)
        require(total <= len(tokens) + ahead, "record", "tokens that were never computed")
        if not last.cut_short:
            least = len(last.tokens) // size * size
            require(total >= least, "record", "an answer that was cached is missing")
        if self._setup.owner == "own" and last.cut_short:
            tokens = last.prompt  # The machine does not know how far its last commit came.
        prefixes = oracle.prefixes(tokens, last.namespace)[block - 1 - ahead :: block]
        return list(zip(line["hash_ids"], prefixes.tolist(), strict=False))
