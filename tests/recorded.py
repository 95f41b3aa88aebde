"""Reads and replays a recorded trace, and makes traffic that is worth recording."""

import json
import random
from pathlib import Path

from typer.testing import CliRunner

from hiradix._cli.app import app


def lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def requests_in(path):
    return sorted((line for line in lines(path) if "hash_ids" in line), key=lambda r: r["order"])


def replayed(path, *flags):
    """What `hiradix replay` says."""
    result = CliRunner().invoke(
        app, ["replay", str(path), "--json", *flags], catch_exceptions=False
    )
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


class Chats:
    """`count` conversations with one system prompt. Some come back more often than others, and a
    new one takes the place of one that has `longest` tokens. Lengths are in units of `scale`."""

    def __init__(self, count, longest, scale=1, seed=0):
        self._draw, self._longest, self._scale = random.Random(seed), longest, scale
        self._system = self._text(24, 24)
        self._idle = dict.fromkeys(range(count))

    def next_turn(self):
        """The conversation's number, its prompt, and an answer."""
        (chat,) = self._draw.choices(list(self._idle), [1 / (4 + n) for n in self._idle])
        history = self._idle.pop(chat)
        if history is None or len(history) >= self._longest:
            history = self._system + self._text(30, 110)
        return chat, history + self._text(5, 30), self._text(3, 14)

    def end_turn(self, chat, tokens):
        self._idle[chat] = list(tokens)

    def _text(self, least, most):
        count = self._draw.randint(least * self._scale, most * self._scale)
        return self._draw.choices(range(10, 500), k=count)
