"""kv-cache-tester's format: a record is a conversation, with an id for each whole block."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from hiradix.replay._traces.formats.reader import Reader
from hiradix.replay._traces.records import (
    Record,
    bounded,
    get,
    integers,
    namespace_of,
    need,
    number,
    of_kind,
    optional,
    show,
    within,
)
from hiradix.replay._traces.spool import StoredRequest


class KvCacheTesterReader(Reader):
    name, keys = "kv-cache-tester", ("requests",)

    def _time_of(self, record: Record) -> float:
        return 0  # Each conversation has a clock of its own, so all start together.

    def _add_requests(self, record: Record) -> None:
        entries = of_kind(need(record, "requests"), list, "requests")
        self._note_block_size(size := bounded(record, "block_size", 1))
        if (scope := optional(record, "hash_id_scope", "local")) not in ("local", "global"):
            raise ValueError(f"hash_id_scope must be 'local' or 'global', got {show(scope)}")
        timed = list(self._flatten(entries, size, 0, "requests"))
        if scope == "local" and timed:
            known = np.unique(np.concatenate([request.ids for _, request in timed]))
            first = self._ids.unused(len(known))
        for time, request in timed:
            ids = first + known.searchsorted(request.ids) if scope == "local" else request.ids
            self._spool.add(time, request._replace(ids=self._ids.with_rest(ids)))

    def _flatten(
        self, entries: list[Any], size: int, start: float, what: str
    ) -> Iterator[tuple[float, StoredRequest]]:
        """Yields each request with its time, and those of the subagents among the entries."""
        origin = None
        for index, entry in enumerate(entries):
            of_kind(entry, dict, where := f"{what}[{index}]")
            with within(f"{where}: "):
                time = number(need(entry, "t"), "t")
                if origin is None:  # A subagent's clock is its parent's, or starts again from 0.
                    origin = start if time < start / 2 else 0
                inner = optional(entry, "requests", list[Any]())
                is_subagent = inner or get(entry, "type") == "subagent"
                if not is_subagent and (request := self._request(entry, size)):
                    yield origin + time, request
            yield from self._flatten(inner, size, origin + time, f"{where}.requests")

    def _request(self, entry: Record, size: int) -> StoredRequest | None:
        length = bounded(entry, "in", 0)
        ids = self._ids.as_tokens(integers(optional(entry, "hash_ids", list[Any]()), "hash_ids"))
        if len(ids) > -(-length // size):
            raise ValueError(f"{len(ids):,} blocks of {size} are more than its {length:,} tokens")
        if len(ids) < length // size:
            self._warn("a request has fewer hash_ids than blocks, so the rest of it cannot hit")
        if not length:
            self._skip_empty_prompt()
            return None
        return StoredRequest(ids, length, block_size=size, namespace=namespace_of(entry))
