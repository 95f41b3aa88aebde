"""Recurrent layers for the fake model: a state is a function of exactly the tokens before it.

States move between blocks as in vLLM's GPU runner, whose Triton kernels cannot run here. A request
runs in the column of its step's last token, and each draft leaves a state one column further.
"""

import zlib
from dataclasses import dataclass

import numpy as np
from vllm.model_executor.layers.mamba.checkpoint import compute_mamba_prefill_checkpoints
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
        for name, words, table, rule in self._layers(running):
            seed = zlib.crc32(repr((name, self._rank, weights)).encode())
            if work.start:
                state = words[table[running.column + running.accepted_drafts]]
                right = np.array_equal(state, _state(hashes[work.start - 1] + seed, state))
                assert right, f"{name} has a wrong state"
            for column, tokens in (self._checkpoint(work, rule) | written).items():
                assert table[column], "a state is written to the null block"
                words[table[column]] = _state(hashes[tokens - 1] + seed, words[0])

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

    def _checkpoint(self, work, rule):
        """Some kernels also write a state from the middle of a prefill."""
        if work.drafts or not rule.num_prefill_checkpoint_blocks:
            return {}
        (offset,), (column,) = compute_mamba_prefill_checkpoints(
            [len(work.tokens)],
            [len(work.tokens) - work.start],
            self._cache.hash_block_size,
            self._block,
            rule.prefill_checkpoint_alignment,
            self._cache.cache_hit_alignment_tokens,
            self._lookahead,
        )
        tables = self._running[work.request].tables
        backed = offset and all(tables[group][column] for group in self._groups)
        return {column: work.start + offset} if backed else {}

    def _copy(self, running, source, target):
        for _, words, table, _ in self._layers(running):
            words[table[target]] = words[table[source]]

    def _layers(self, running):
        for index, group in self._groups.items():
            for name in group.kv_cache_specs:
                yield name, self._words[name], running.tables[index], group.manager_config.params


def _state(value, like):
    steps = np.arange(1, 2 * like.size, 2, dtype=np.int64).reshape(like.shape)
    return (steps * value >> 8).astype(np.int32)
