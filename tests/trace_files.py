"""Writes small traces, and reads them back as lists."""

import json

from hiradix.replay import Trace


def write_lines(path, rows):
    """A row that is text is written as it is."""
    path.write_text("".join((r if isinstance(r, str) else json.dumps(r)) + "\n" for r in rows))
    return path


def entries_of(path, **options):
    with Trace(path, **options) as trace:
        return [
            entry._replace(prompt=entry.prompt.tolist(), answer=entry.answer.tolist())
            for entry in trace.entries()
        ]


def prompts_of(path, **options):
    return [entry.prompt for entry in entries_of(path, **options)]


def warnings_of(path, **options):
    with Trace(path, **options) as trace:
        return "\n".join(trace.warnings)


def shared(a, b):
    """The length of the common prefix."""
    return next(
        (i for i, pair in enumerate(zip(a, b, strict=False)) if pair[0] != pair[1]),
        min(len(a), len(b)),
    )
