"""Prompts that often share a prefix, in namespaces that barely differ."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from typing import TypeVar

import numpy as np

from hiradix._base.keys import Media, Namespace
from hiradix.testing._setups import Setup, longest

# Each token has another that equals it in its low 32 bits.
TOKENS = (0, 1, 1 << 32, (1 << 32) + 1, (1 << 32) - 1, (1 << 63) - 1)

T = TypeVar("T")


def pick(items: Sequence[T], index: int) -> list[T]:
    """Return a list of the item at `index`, which wraps around, or no item if there is none."""
    return [items[index % len(items)]] if items else []


def namespaces(size: int) -> list[Namespace]:
    return [
        Namespace(),
        Namespace(salt="x"),
        Namespace(adapter="x"),
        Namespace(salt=b"x"),
        Namespace(media=[Media(size, "cat")]),
        Namespace(media=[Media(size, "dog")]),
        Namespace(media=[Media(size, "cat"), Media(3 * size - 1, "cat")]),
        Namespace(salt=""),
        Namespace(adapter=b"x"),
        Namespace(salt="x", adapter="x"),
        Namespace(salt="x", media=[Media(size, "cat")]),
        Namespace(media=[Media(0, "cat")]),
        Namespace(media=[Media(size, b"cat")]),
        Namespace(media=[Media(size + 1, "cat")]),
        Namespace(media=[Media(size, "cat"), Media(size, "dog")]),
        Namespace(salt=np.str_("x")),  # It equals the second.
    ]


class Prompts:
    def __init__(self, setup: Setup) -> None:
        self._size, self._room = setup.layout.page_size, longest(setup)
        self._spaces = namespaces(self._size)
        self._history: deque[tuple[list[int], Namespace]] = deque([([], Namespace())], maxlen=6)

    def make(
        self, base: int, cut: int, grow: int, token: int, space: int
    ) -> tuple[list[int], Namespace]:
        """Make a prompt of an earlier sequence, less `cut` 64ths of it, and some new tokens."""
        tokens, namespace = pick(self._history, base)[0]
        # Most prompts are well short of the pool, so that several fit, and a few are beyond it.
        limit = self._room + 2 if grow % 16 == 15 else self._room * 2 // 3
        kept = tokens[: len(tokens) - len(tokens) * cut // 64][:limit]
        new = grow // 2 % (self._room // 2 + 1 if grow % 2 else self._size + 2)
        prompt = (kept + [TOKENS[token]] * new)[:limit] or [TOKENS[token]]
        return prompt, self._spaces[space - 1] if space else namespace

    def known(self) -> list[tuple[list[int], Namespace]]:
        return list(self._history)

    def remember(self, tokens: list[int], namespace: Namespace) -> None:
        if (tokens, namespace) not in self._history:
            self._history.appendleft((tokens, namespace))
