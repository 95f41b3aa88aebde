"""A worker's digest of the weights, at start-up and whenever the scheduler asks again.

Data-parallel engines each have a share of the experts, so a worker's KV also depends on its peers'
weights. Their schedulers need not ask at the same step or at all, so a worker asks them itself.
"""

from __future__ import annotations

import uuid
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist

from hiradix._base.plans.orders import Answer
from hiradix._runtime.ranks import gather
from hiradix.integrations._board import Board
from hiradix.integrations._weights import weights_digest


class _Open(NamedTuple):
    """An open `question`, this worker's `digest` for it, and its `call` for the peers' digests."""

    question: int
    digest: str
    call: int


class Digests:
    """`models` gives the worker's present model and drafts. `peers` is its data-parallel group."""

    def __init__(
        self,
        models: Callable[[], Sequence[torch.nn.Module]],
        rank: int,
        peers: dist.ProcessGroup | None = None,
    ) -> None:
        self._models, self._rank, self._peers = models, rank, peers
        self._board = Board(peers) if peers is not None and peers.size() > 1 else None
        self._open: list[_Open] = []
        self._answers: list[Answer] = []
        self._posted = 0

    def first(self) -> str:
        """Return the digest at start-up. This is a collective call of the peers."""
        return " ".join(gather(self._peers, self._own()) if self._peers else [self._own()])

    def ask(self, question: int) -> None:
        if self._board is None:
            self._answers.append(Answer(question, self._rank, self._own()))
        else:
            call = self._board.call()
            self._open.append(_Open(question, self._post(self._board, call), call))

    def poll(self) -> None:
        """Answer the peers, and take in their answers. Call it before every forward."""
        if (board := self._board) is None:
            return
        if (call := board.latest_call()) > self._posted:
            self._post(board, call)
        posted = board.read() if self._open else []
        while self._open and posted and all(one.number >= self._open[0].call for one in posted):
            question, ours, _ = self._open.pop(0)
            digests = [ours if n == board.rank else one.digest for n, one in enumerate(posted)]
            self._answers.append(Answer(question, self._rank, " ".join(digests)))

    def take_answers(self) -> list[Answer]:
        answers, self._answers = self._answers, []
        return answers

    def _own(self) -> str:
        """Without a model the digest is random, as nothing shows that the weights are the same."""
        models = self._models()
        return weights_digest(models) if models else uuid.uuid4().hex

    def _post(self, board: Board, call: int) -> str:
        board.post(call, digest := self._own())
        self._posted = call
        return digest
