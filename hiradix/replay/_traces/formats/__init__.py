"""Has one reader for each format, and finds the format that a record belongs to."""

from __future__ import annotations

from contextlib import suppress

from hiradix.replay._traces.formats.kv_cache_tester import KvCacheTesterReader
from hiradix.replay._traces.formats.logs import TextReader, TokenIdsReader
from hiradix.replay._traces.formats.mooncake import MooncakeReader
from hiradix.replay._traces.formats.openai import OpenAIReader
from hiradix.replay._traces.formats.reader import Reader
from hiradix.replay._traces.formats.recorded import RecordedReader
from hiradix.replay._traces.formats.sharegpt import ShareGPTReader
from hiradix.replay._traces.parsing import BadLine
from hiradix.replay._traces.records import Record, show

# A record with the keys of two formats is taken for the earlier one, as ids are surer than text.
READERS: dict[str, type[Reader]] = {
    reader.name: reader
    for reader in (
        RecordedReader,
        MooncakeReader,
        TokenIdsReader,
        ShareGPTReader,
        OpenAIReader,
        TextReader,
        KvCacheTesterReader,
    )
}
FORMATS = tuple(READERS)


def format_of(record: Record | BadLine) -> type[Reader]:
    """Returns the reader for a trace that starts with this record."""
    if isinstance(record, BadLine):
        raise ValueError(f"{record.cause}; a trace is JSON or JSON Lines, and plain, gzip or xz")
    if (reader := _match(record)) is None:
        keys = [show(key) + " (null)" * (record[key] is None) for key in list(record)[:8]]
        found = ", ".join(keys) or "no keys"
        known = ", ".join(key for reader in READERS.values() for key in reader.keys)
        raise ValueError(f"no known format: the record has {found}, and none of {known}")
    return reader


def unlike(reader: Reader, record: Record) -> str:
    """Returns a remark for the error of a record that is of another format than its trace."""
    if isinstance(reader, RecordedReader) and "order" in record:
        return ""
    with suppress(ValueError):  # A key that appears twice can hide a record's format.
        if not reader.matches(record) and (other := _match(record)):
            return f" (the trace is read as {reader.name}, but this record looks like {other.name})"
    return ""


def _match(record: Record) -> type[Reader] | None:
    # With a length alone, Mooncake's reader can name the key that is missing.
    last = MooncakeReader if "input_length" in record else None
    return next((reader for reader in READERS.values() if reader.matches(record)), last)
