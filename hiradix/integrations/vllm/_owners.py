"""Knows whose KV each block of vLLM's cache has. vLLM itself keeps only a hash of that."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from hiradix._base.keys import Namespace, covers
from hiradix.integrations._patching import call_before


def label_of(lora_request: Any) -> str:
    """vLLM's cache knows a LoRA adapter by its name and its path."""
    return repr((lora_request.lora_name, lora_request.lora_path))


class Owners:
    """Watches every call in which `pool`, vLLM's `BlockPool`, gives a block a hash."""

    def __init__(self, pool: Any) -> None:
        self._owners: dict[int, tuple[str | None, str | None]] = {}
        """For each block, the salt and the adapter of the last request that has cached it."""
        call_before(pool, "cache_full_blocks", self._note_full)
        call_before(pool, "cache_partial_block", self._note_partial)
        call_before(pool, "move_block_hashes", self._note_move)

    def blocks_of(self, namespace: Namespace) -> set[int]:
        covered = {owner for owner in set(self._owners.values()) if covers(namespace, owner)}
        return {block for block, owner in self._owners.items() if owner in covered}

    def _note_full(
        self,
        request: Any,
        blocks: Sequence[Any],
        num_cached_blocks: int,
        num_full_blocks: int,
        *_: Any,
        **__: Any,
    ) -> None:
        owner = request.cache_salt, request.lora_request and label_of(request.lora_request)
        for block in blocks[num_cached_blocks:num_full_blocks]:
            self._owners[block.block_id] = owner

    def _note_partial(self, request: Any, block: Any, *_: Any, **__: Any) -> None:
        self._note_full(request, [block], 0, 1)

    def _note_move(self, src_block: Any, dst_block: Any) -> None:
        self._owners[dst_block.block_id] = self._owners.get(src_block.block_id, (None, None))
