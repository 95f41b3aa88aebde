"""What the workers tell the scheduler at start-up, and whether it plans for what they have."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from vllm.distributed.kv_transfer.kv_connector.v1 import base

from hiradix._base.errors import LayoutError
from hiradix._base.plans.host_pages import PageFormat, arena_shape
from hiradix.integrations.vllm._block_map import BlockMap
from hiradix.integrations.vllm._groups import Identical, Places


class Sizes(NamedTuple):
    """All that a plan takes for granted about the memory of the worker that runs it."""

    device_blocks: int
    tokens_in_a_block: list[int]
    windows: list[int | None]
    blocks_in_a_page: list[object]
    bundles: list[list[int]]
    bytes_in_a_host_page: list[int]
    bytes_in_the_arena: int


class Worker(NamedTuple):
    digest: str
    sizes: Sizes


@dataclass
class Handshake(base.KVConnectorHandshakeMetadata):  # type: ignore[misc]
    """vLLM keeps one handshake for each stage and tensor-parallel rank, so each has all `workers`
    of the engine, by rank."""

    identical: Identical
    places: Places
    workers: Mapping[int, Worker]

    @property
    def digests(self) -> dict[int, str]:
        return {rank: worker.digest for rank, worker in self.workers.items()}

    def require_sizes(self, planned: Sizes) -> None:
        for rank, worker in self.workers.items():
            if lines := "".join(
                f"\n- {name.replace('_', ' ')}: {ours} in the scheduler, {theirs} in the worker"
                for name, ours, theirs in zip(Sizes._fields, planned, worker.sizes, strict=True)
                if ours != theirs
            ):
                raise LayoutError(
                    f"vLLM's scheduler and its worker {rank} do not have the same KV cache{lines}"
                )


def sizes_of(
    block_map: BlockMap, host_memory: int, blocks: int, block_sizes: Sequence[int]
) -> Sizes:
    layout = block_map.layout
    return Sizes(
        blocks,
        list(block_sizes),
        [group.window for group in block_map.groups],
        list(block_map.tracks),
        block_map.alike,
        [page.raw_bytes for page in PageFormat.of(layout)],
        arena_shape(layout, host_memory).total_bytes,
    )
