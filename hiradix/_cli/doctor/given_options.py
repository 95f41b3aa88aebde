"""Tells the unknown options that a user has set from those that a server has set by itself."""

from __future__ import annotations

import os
import re
from itertools import pairwise
from pathlib import Path

from hiradix.integrations._releases.surface import Surface


def given_options(
    line: list[str], changed: set[str], new_flags: set[str], known: Surface
) -> list[str]:
    """Return the unknown options and flags that the user's `line` or environment sets.

    `changed` has the unknown options that the server did not find at their defaults. One of
    the `new_flags` may set such an option under another name, and so may an abbreviation.
    """
    files = [Path(path) for flag, path in pairwise(line) if flag == "--config"]
    text = " ".join([*line, *(file.read_text(errors="replace") for file in files), *os.environ])
    words = set(re.findall(r"\w+", re.sub(r"--(no-)?", " ", text).replace("-", "_")))
    flags = {_word(flag) for flag in re.findall(r"--\w[\w-]*", " ".join(line))}
    known_words = {_word(name) for name in (*known.options, *known.flags)}
    abbreviations = tuple(flags - known_words) if changed else ()
    return sorted(
        name
        for name in changed | new_flags
        if _word(name) in words or _word(name).startswith(abbreviations)
    )


def _word(name: str) -> str:
    """Spell `Config.some_name`, `--some-name` and `--no-some-name` as `some_name`."""
    return re.split(r"\.|--(?:no-)?", name)[-1].replace("-", "_")
