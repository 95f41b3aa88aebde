"""Finds where a server calls hiradix's hooks, which are its overrides and its patches."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping

from hiradix.integrations._releases.server import Server
from hiradix.integrations._releases.source import Source, without_prose


def calling_files(source: Source, files: Iterable[str], pattern: str, hook: str) -> Iterator[str]:
    """Yield those of the `files` whose code matches `pattern`, which has the `hook` in it."""
    for file in files:
        if hook in (text := source.text(file)) and re.search(pattern, without_prose(text)):
            yield file


def any_call(hook: str) -> str:
    """A regular expression for any use of the name but its definition."""
    return rf'[."]{hook}\b|(?<!def )\b{hook}[(,]'


def own_files(server: Server, source: Source) -> list[str]:
    """All files from which a call can reach hiradix."""
    others = set(source.files(server.other_caches))
    return [file for file in source.files("**/*.py") if file not in others]


def uncalled(server: Server, source: Source, hooks: Mapping[str, str]) -> list[str]:
    """Those of the `hooks` that nothing calls. Each comes with the file to look in first."""

    def files(first: str) -> Iterator[str]:
        yield from source.files(first)
        yield from own_files(server, source)

    return [
        hook
        for hook, first in hooks.items()
        if not any(calling_files(source, files(first), any_call(hook), hook))
    ]
