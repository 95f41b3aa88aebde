"""One reader for each format, and which of them a record belongs to."""

from __future__ import annotations

from hiradix.replay._traces.formats.kv_cache_tester import KvCacheTester
from hiradix.replay._traces.formats.mooncake import Mooncake
from hiradix.replay._traces.formats.openai import OpenAI
from hiradix.replay._traces.formats.reader import Reader
from hiradix.replay._traces.formats.recorded import Recorded
from hiradix.replay._traces.formats.sharegpt import ShareGPT
from hiradix.replay._traces.formats.text import Text
from hiradix.replay._traces.formats.tokens import TokenIds
from hiradix.replay._traces.json import BadLine
from hiradix.replay._traces.records import Record, show

# Where a record has the keys of two formats, the earlier one is taken: ids are surer than text.
READERS: dict[str, type[Reader]] = {
    reader.name: reader
    for reader in (Recorded, Mooncake, TokenIds, ShareGPT, OpenAI, Text, KvCacheTester)
}
FORMATS = tuple(READERS)


def recognise(record: Record) -> type[Reader]:
    if (reader := _match(record)) is None:
        found = ", ".join(map(show, list(record)[:8])) or "no keys"
        known = ", ".join(key for reader in READERS.values() for key in reader.keys)
        raise ValueError(f"no known format: the record has {found}, and none of {known}")
    return reader


def unlike(reader: Reader, record: Record | BadLine) -> str:
    """Ends the error of a record that is of another format than its trace."""
    if isinstance(record, BadLine) or reader.matches(record) or not (other := _match(record)):
        return ""
    if isinstance(reader, Recorded) and "order" in record:
        return ""
    return f" (the trace is read as {reader.name}, but this record looks like {other.name})"


def _match(record: Record) -> type[Reader] | None:
    # With a length alone, Mooncake's reader can name the key that is missing.
    last = Mooncake if "input_length" in record else None
    return next((reader for reader in READERS.values() if reader.matches(record)), last)
