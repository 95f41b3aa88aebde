"""Replays requests on a cache that owns its device pages, as in the library and under SGLang."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from hiradix._base.errors import NeverFitsError
from hiradix._base.keys import Key, Tokens
from hiradix._base.plans.copies import ArenaShape, CopyResult
from hiradix._base.plans.storage import StorageResult
from hiradix._planner.frontends.own.batch import Batch, LeasedRequest
from hiradix._planner.frontends.own.requests import Requests
from hiradix._planner.owners.own import OwnOwner
from hiradix._planner.planner import Planner
from hiradix._planner.tree.node import Hints
from hiradix.replay._replica import End, Overlaps, Replica
from hiradix.replay._setting import Setting, Sizes
from hiradix.replay._storage import SizeStore

_LEAST_STEP = 16  # A step of an answer has at least so many tokens.


class OwnReplica(Replica):
    def __init__(
        self, setting: Setting, sizes: Sizes, overlaps: Overlaps, store: SizeStore
    ) -> None:
        planner = Planner(
            setting.layout,
            OwnOwner(sizes.pages),
            ArenaShape.for_budget(sizes.host_bytes),
            lambda plan: self._in_flight.append(plan.id),
            pack=setting.pack,
            eviction=setting.eviction,
        )
        super().__init__(planner, overlaps, store)
        self._layout, self._chunk, self._requests = setting.layout, sizes.chunk, Requests(planner)

    def flush(self) -> None:
        self.planner.flush()

    def attach_storage(self, span: int, least_tokens: int) -> None:
        self.planner.attach_storage(self._storage_plans.append, span, least_tokens)

    def _report(self, copies: Sequence[CopyResult], stored: Sequence[StorageResult]) -> None:
        if copies:
            self.planner.retire(copies)
        else:
            self.planner.advance_storage(stored)

    def _run(self, key: Key, answer: Tokens, hints: Hints) -> tuple[int, End]:
        requests, prompt = self._requests, key.tokens
        if self.planner.prefetch(key, awaited=False):
            self._wait_for_storage()
        while requests.admit(request := requests.match(key, self._chunk, hints)):
            self._wait_for_pages()
        hit = request.length
        self._prefill(request, prompt)
        if len(answer):
            self._wait_for_storage()  # The prompt is written while the answer is generated.
            self._generate(request, answer)
        return hit, partial(requests.release, request)

    def _prefill(self, request: LeasedRequest, prompt: Tokens) -> None:
        while (start := request.length) < len(prompt):
            end = start + self._chunk
            if request.states:
                end = min(end, request.next_snapshot(self.planner.geometry))
            self._step(request, prompt[start:end])

    def _generate(self, request: LeasedRequest, answer: Tokens) -> None:
        """Generates the answer in steps of whole pages, which evict just as single tokens would."""
        size, first, last = self._layout.page_size, request.length, request.length + len(answer)
        step = self._layout.pages_for(_LEAST_STEP) * size
        while (start := request.length) < last:
            end = start - start % step + step
            if end > last:  # The last whole page leaves the answer's state.
                end = last - last % size if last - last % size > start else last
            try:
                self._step(request, answer[start - first : end - first])
            except NeverFitsError:
                if step == size:
                    return
                step = size

    def _step(self, request: LeasedRequest, tokens: Tokens) -> None:
        requests, batch = self._requests, Batch([request], tokens, [len(tokens)])
        while requests.prepare(batch):
            self._wait_for_pages()
        requests.commit(batch, requests.check_commit(batch, None))
