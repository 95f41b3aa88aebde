"""What the front end knows of its workers' weights.

    sure ── a reset or an update ──▶ in doubt ── a step with requests ──▶ asked
      ▲                                                                     │
      └────────────────── every worker has sent its digest ─────────────────┘

The question waits for a request, because a reset may come before the new weights do.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Mapping

from hiradix._base.plans.orders import Answer


def combined(digests: Mapping[int, str]) -> str:
    """Return one digest of the server's weights, from each worker's digest by its rank."""
    return hashlib.sha256(repr(sorted(digests.items())).encode()).hexdigest()


class Doubt:
    """A doubt is true while the weights may have changed. `digests` are those from start-up."""

    def __init__(self, digests: Mapping[int, str]) -> None:
        self._weights, self._workers = combined(digests), len(digests)
        self._raised, self._questions = False, 0
        self._open: dict[int, dict[int, str]] = {}
        """The answers so far to each question that some worker has yet to answer."""

    def __bool__(self) -> bool:
        return self._raised or bool(self._open)

    @property
    def weights(self) -> str | None:
        """The digest of the weights that have computed all that is cached, or None if the latest
        forwards may have had others."""
        return None if self._open else self._weights

    def begin(self) -> None:
        self._raised = True

    def question(self) -> int:
        """Return the number of a new question for the workers, or 0 if none has to be asked."""
        if not self._raised:
            return 0
        self._raised, self._questions = False, self._questions + 1
        self._open[self._questions] = {}
        return self._questions

    def take(self, answers: Iterable[Answer]) -> bool:
        """Take in answers, and return whether they show that the weights have changed."""
        changed = False
        for question, rank, ours in answers:
            self._open[question][rank] = ours
            if len(self._open[question]) == self._workers:
                before, self._weights = self._weights, combined(self._open.pop(question))
                changed |= self._weights != before
        return changed
