"""Recurrent layers for the fake model: a state is a function of exactly the tokens before it.

States move between blocks as in vLLM's GPU runner, whose Triton kernels cannot run here. A request
runs in the column of its step's last token, and each draft leaves a state one column further.
"""

import zlib
from dataclasses import dataclass

import numpy as np
from releases import checkpoint_block
from vllm.v1.core.single_type_kv_cache_manager import MambaManager


@dataclass
class Running:
    """A worker's tables only grow, so they still name blocks that the scheduler has freed."""

    tables: tuple[list[int], ...]
    column: int
    accepted_drafts: int = 0


class FakeStates:
    def __init__(self, config, cache, words, rank):
        self._groups = {
            index: group
            for index, group in enumerate(cache.kv_cache_groups)
            if group.manager_cls is MambaManager
        }
        self._words, self._rank, self._running = words, rank, {}
        self._cache, self._lookahead = cache, config.num_hash_lookahead_tokens
        self._block = max((group.block_size for group in self._groups.values()), default=1)

    def update(self, scheduled):
        self._scheduled = scheduled
        for new in scheduled.scheduled_new_reqs:
            column = (new.num_computed_tokens - 1) // self._block
            self._running[new.req_id] = Running(tuple(map(list, new.block_ids)), column)
        cached = scheduled.scheduled_cached_reqs
        for id_, added in zip(cached.req_ids, cached.new_block_ids, strict=True):
            for table, blocks in zip(self._running[id_].tables, added or (), strict=False):
                table += blocks

    def before_forward(self, work):
        """vLLM does this before it calls the connector."""
        running, column = self._running[work.request], (len(work.tokens) - 1) // self._block
        if 0 <= running.column != column:
            self._copy(running, running.column + running.accepted_drafts, column)
            running.accepted_drafts = 0
        running.column = column

    def forward(self, work, hashes, weights):
        running, certain = self._running[work.request], len(work.tokens) - work.drafts
        written = {running.column + draft: certain + draft for draft in range(work.drafts + 1)}
        for name, words, table, group in self._layers(running):
            seed = zlib.crc32(repr((name, self._rank, weights)).encode())
            if work.start:
                state = words[table[running.column + running.accepted_drafts]]
                right = np.array_equal(state, _state(hashes[work.start - 1] + seed, state))
                assert right, f"{name} has a wrong state"
            rule, context = (
                self._groups[group].manager_config.params,
                (self._cache, self._lookahead),
            )
            blocks = checkpoint_block(self._scheduled, work, group, rule, table, *context)
            for block, tokens in (blocks | {table[c]: n for c, n in written.items()}).items():
                assert block, "a state is written to the null block"
                words[block] = _state(hashes[tokens - 1] + seed, words[0])

    def after_sampling(self, work):
        """If the accepted drafts cross the end of a block, that block gets the state there."""
        running, certain = self._running[work.request], len(work.tokens) - work.drafts
        running.accepted_drafts = work.accepted_drafts
        boundary = (certain + work.accepted_drafts) // self._block * self._block
        if boundary >= certain:
            column = boundary // self._block - 1
            self._copy(running, running.column + boundary - certain, column)
            if column == running.column:
                running.accepted_drafts = 0

    def _copy(self, running, source, target):
        for _, words, table, _ in self._layers(running):
            words[table[target]] = words[table[source]]

    def _layers(self, running):
        for index, group in self._groups.items():
            for name in group.kv_cache_specs:
                yield name, self._words[name], running.tables[index], index


def _state(value, like):
    steps = np.arange(1, 2 * like.size, 2, dtype=np.int64).reshape(like.shape)
    return (steps * value >> 8).astype(np.int32)
