"""Mooncake's format: an id for each block of the prompt, at a block size that is not stated."""

from __future__ import annotations

from hiradix.replay._traces.formats.reader import Reader
from hiradix.replay._traces.records import (
    MAX_TOKENS,
    Record,
    bounded,
    get,
    integer,
    integers,
    namespace_of,
    need,
    number,
    show,
)
from hiradix.replay._traces.spool import StoredRequest


class MooncakeReader(Reader):
    name, keys, keeps_order = "mooncake", ("hash_ids",), True

    def _time_of(self, record: Record) -> float | None:
        return None if (time := get(record, "timestamp")) is None else number(time, "timestamp")

    def _add_requests(self, record: Record) -> None:
        length = bounded(record, "input_length", 1)
        ids = integers(need(record, "hash_ids"), "hash_ids")
        output = get(record, "output_length")
        if output is not None and integer(output, "output_length") < 0:
            raise ValueError(f"output_length must not be negative, got {show(output)}")
        if not 1 <= len(ids) <= length:
            raise ValueError(f"{len(ids):,} hash_ids cannot cover an input_length of {length:,}")
        self._narrow(length, len(ids))
        tokens, namespace = self._ids.as_tokens(ids), namespace_of(record)
        self._spool.add(self._time, StoredRequest(tokens, length, 0, None, namespace))

    def finish(self) -> None:
        if len(self.block_sizes) > 1:
            sizes = _describe(self.block_sizes)
            raise ValueError(f"its lines fit {sizes}: choose with --block-size")

    def _narrow(self, length: int, ids: int) -> None:
        """Keeps the block sizes at which the ids cover the prompt, with no id to spare."""
        least = -(-length // ids)
        fitting = range(least, (length - 1) // (ids - 1) + 1 if ids > 1 else MAX_TOKENS + 1)
        known = self.block_sizes
        self.block_sizes = range(max(known.start, fitting.start), min(known.stop, fitting.stop))
        if not self.block_sizes:
            source = "--block-size gives" if self._given_size else "the lines before it fit"
            raise ValueError(
                f"{ids:,} hash_ids for {length:,} tokens fit {_describe(fitting)}, "
                f"but {source} {_describe(known)}"
            )


def _describe(sizes: range) -> str:
    if len(sizes) < 2:
        return f"a block size of {sizes[0]}" if sizes else "no block size"
    if sizes[-1] == MAX_TOKENS:
        return f"any block size from {sizes[0]}"
    return f"block sizes {sizes[0]} to {sizes[-1]}"
