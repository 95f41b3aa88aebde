"""Finds where a server calls hiradix's hooks, which are its overrides and its patches."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from hiradix.integrations._releases.server import Server
from hiradix.integrations._releases.source import Source


class Call(NamedTuple):
    """A way to call a `hook`. A `direct` call is on one of `Server.receivers`, which tells it from
    a call of another object's method. Any other use of the name counts as a call too."""

    server: Server
    hook: str
    direct: bool

    def is_in(self, code: str) -> bool:
        if (hook := self.hook) not in code:
            return False
        # With the name first, a search is many times faster.
        pattern = rf'{hook}(?:(?<=[."]{hook})\b|(?<!def {hook})(?<!\w{hook})[(,])'
        if self.direct:
            pattern = rf'(?:{self.server.receivers})(?:\s*\.|, "){hook}\b'
        return bool(re.search(pattern, code))

    def files(self, source: Source, among: Iterable[str]) -> Iterator[str]:
        return (f for f in among if self.hook in source.text(f) and self.is_in(source.code(f)))

    def is_made(self, source: Source, likely: str) -> bool:
        """Whether the server makes this call. The `likely` file saves a search of all others."""
        return any(self.files(source, source.files(likely))) or any(
            self.files(source, own_files(self.server, source))
        )


def own_files(server: Server, source: Source) -> list[str]:
    """All files from which a call can reach hiradix."""
    others = set(source.files(server.other_caches))
    return [file for file in source.files("**/*.py") if file not in others]
