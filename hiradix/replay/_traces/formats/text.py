"""Text traces such as LMCache's, whose `input` is the whole prompt."""

from __future__ import annotations

from collections.abc import Iterator

from hiradix.replay._traces.formats.logs import Log, unwrapped
from hiradix.replay._traces.formats.namespaces import namespace_of
from hiradix.replay._traces.records import Record, need, of_kind, optional
from hiradix.replay._traces.spool import StoredRequest


class TextReader(Log):
    name, keys = "text", ("input",)

    def requests(self, record: Record) -> Iterator[StoredRequest]:
        prompt = of_kind(need(fields := unwrapped(record), "input"), str, "input")
        tokens = self._tokenizer.text(prompt, optional(fields, "output", ""))
        yield from self._request(*tokens, namespace_of(fields))
