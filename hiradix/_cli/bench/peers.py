"""Other ways to restore scattered pages, each with the memory layout that its users have."""

from __future__ import annotations

import importlib
import importlib.util
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from hiradix._base.errors import InvariantError
from hiradix._cli.bench.link import median_seconds
from hiradix._transfer.device.native import extension

_LAYERS = 32
_MAX_BYTES = 256 << 20
_MAX_PIECES = 1 << 16  # At a microsecond a piece, more would only make the run longer.


class _Task(NamedTuple):
    """What a peer has to do: move all of `host` to `pages` of the pools in `memory`."""

    host: torch.Tensor
    memory: torch.Tensor
    pages: torch.Tensor
    page_size: int
    row_bytes: int


class _Peer(NamedTuple):
    """A peer's restore. `source` and `pools` are views as (layer, K or V, page, token, byte)."""

    work: Callable[[], None]
    source: torch.Tensor
    pools: torch.Tensor


def measure_peers(
    host: torch.Tensor, device: torch.device, row_bytes: int, page_size: int
) -> dict[str, float | None]:
    """Returns each peer's GB/s and checks its bytes. One that cannot run this shape gets None."""
    page = 2 * _LAYERS * page_size * row_bytes
    count = min(min(len(host), _MAX_BYTES) // page, _MAX_PIECES // _LAYERS)
    pages = torch.randperm(4 * count, generator=torch.Generator().manual_seed(0))[:count]
    speeds: dict[str, float | None] = {}
    for name, make in (("torch", _indexing), ("batched_dma", _batched_dma), ("sglang", _sglang)):
        memory = torch.zeros(4 * count * page, dtype=torch.uint8, device=device)
        task = _Task(host[: count * page], memory, pages, page_size, row_bytes)
        speeds[name] = None
        if count and (peer := make(task)):
            seconds = median_seconds(peer.work, device, repeats=3)
            moved = task.host.to(device).as_strided(peer.source.shape, peer.source.stride())
            if not torch.equal(peer.pools[:, :, pages], moved):
                raise InvariantError(f"the peer {name!r} restored wrong bytes")
            speeds[name] = len(task.host) / seconds / 1e9
    return speeds


def _by_layer(task: _Task, data: torch.Tensor) -> torch.Tensor:
    return data.view(_LAYERS, 2, -1, task.page_size, task.row_bytes)


def _indexing(task: _Task) -> _Peer:
    """Restores as plain torch does, with `pool[pages] = host[pages].to(device)` for each buffer."""
    source, pools = _by_layer(task, task.host), _by_layer(task, task.memory)
    rows, pages = torch.arange(len(task.pages)), task.pages.to(pools.device)
    wide = [tensor.view(torch.int64).flatten(0, 1) for tensor in (pools, source)]

    def work() -> None:
        for pool, buffer in zip(*wide, strict=True):
            pool[pages] = buffer[rows].to(pool.device, non_blocking=True)

    return _Peer(work, source, pools)


def _batched_dma(task: _Task) -> _Peer | None:
    """Restores as vLLM does, with one descriptor for each page and layer's K and V together."""
    device = task.memory.device
    if (native := extension(device)) is None:
        return None
    page = (2, task.page_size, task.row_bytes)
    source = task.host.view(-1, _LAYERS, *page).permute(1, 2, 0, 3, 4)
    pools = task.memory.view(_LAYERS, -1, *page).transpose(1, 2)
    stream, layers = torch.cuda.Stream(device), np.arange(_LAYERS)[:, None]

    def addresses(tensor: torch.Tensor, pages: np.typing.NDArray[np.int64]) -> torch.Tensor:
        at = tensor.data_ptr() + layers * tensor.stride(0) + pages * tensor.stride(2)
        return torch.from_numpy(at.ravel())

    to = addresses(pools, task.pages.numpy())
    origin = addresses(source, np.arange(len(task.pages)))
    sizes = torch.full_like(to, 2 * task.page_size * task.row_bytes)

    def work() -> None:
        arrays = (array.data_ptr() for array in (to, origin, sizes))
        native.copy_pieces(device.index, stream.cuda_stream, *arrays, len(to))

    return _Peer(work, source, pools)


def _sglang(task: _Task) -> _Peer | None:
    """Restores with SGLang's kernel, layer by layer, from its default host layout."""
    if not task.memory.is_cuda or importlib.util.find_spec("sglang") is None:
        return None
    kernels = importlib.import_module("sglang.kernels.ops.kvcache.hicache")
    size = task.page_size
    if not kernels.can_use_hicache_jit_kernel(element_size=task.row_bytes, page_size=size):
        return None
    source = task.host.view(2, -1, size, _LAYERS, task.row_bytes).permute(3, 0, 1, 2, 4)
    pools = _by_layer(task, task.memory)
    slots = (task.pages[:, None] * size + torch.arange(size)).flatten().to(pools.device)
    rows = torch.arange(len(slots), device=pools.device)
    calls = [
        (*to.flatten(1, 2), slots, *origin.flatten(1, 2), rows)
        for to, origin in zip(pools.view(torch.bfloat16), source.view(torch.bfloat16), strict=True)
    ]

    def work() -> None:
        for arguments in calls:
            kernels.transfer_hicache_one_layer(*arguments, page_size=size)

    return _Peer(work, source, pools)
