"""Checksums of pages' bytes, and chained hashes of their tokens. They find faults, not attacks."""

from __future__ import annotations

import functools
import hashlib

import numpy as np
import torch
from numpy.typing import NDArray

from hiradix._base.keys import Key
from hiradix._transfer.device.gpu import current_stream
from hiradix._transfer.device.native import extension, upload
from hiradix._transfer.device.pools import Pools

_PIECE_BYTES = 16 << 20  # Bounds the temporary tensors.


def _mix(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    x: NDArray[np.uint64] = values * np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x ^= x >> np.uint64(27)
    return x


def _digest(value: object) -> np.uint64:
    return np.uint64(int.from_bytes(hashlib.blake2b(repr(value).encode(), digest_size=8).digest()))


def page_hashes(key: Key, page_size: int, end: int) -> NDArray[np.int64]:
    """For each page before `end`, a hash of the namespace and of all tokens up to its last."""
    known = key.hashes
    if len(known) < end:
        first, last = len(known) * page_size, end * page_size
        places = _mix(np.arange(first + 1, last + 1, dtype=np.uint64))
        terms = _mix(key.tokens[first:last].view(np.uint64) ^ places)
        terms[:1] += known[-1:].view(np.uint64) if len(known) else _digest(key.root)
        for media in key.media_in(first, last):
            terms[media.position - first :][:1] += _digest((media.position, media.identity))
        chain = np.cumsum(terms)[page_size - 1 :: page_size]
        key.hashes = np.concatenate([known, chain.view(np.int64)])
    return key.hashes[:end]


def checksums(pools: Pools, component: int, buffers: int, pages: torch.Tensor) -> torch.Tensor:
    """An int64 for each of the int32 `pages` and each of the component's first `buffers`."""
    device = pools.device
    native = extension(device)
    if native is None:
        return reference_checksums(pools.raw[component][:buffers], pages)
    sums = torch.empty((len(pages), buffers), dtype=torch.int64, device=device)
    native.checksum_pages(
        device.index,
        current_stream(device),
        pools.tables[component].data_ptr(),
        buffers,
        pages.data_ptr(),
        len(pages),
        sums.data_ptr(),
    )
    return sums


def reference_checksums(buffers: list[torch.Tensor], pages: torch.Tensor) -> torch.Tensor:
    """The checksums that csrc/checksum.cu computes, in plain torch."""
    columns = []
    for raw in buffers:
        size = raw.shape[1]
        weights = _weights(-(-size // 4), raw.device)
        sums = []
        for piece in pages.split(max(1, _PIECE_BYTES // size)):
            data = raw.index_select(0, piece)
            if size % 4:
                data = torch.nn.functional.pad(data, (0, -size % 4))
            sums.append(((data.view(torch.int32).long() & 0xFFFFFFFF) * weights).sum(1))
        columns.append(torch.cat(sums))
    return torch.stack(columns, 1)


@functools.lru_cache(maxsize=64)
def _weights(words: int, device: torch.device) -> torch.Tensor:
    odd = _mix(np.arange(1, words + 1, dtype=np.uint64)) | np.uint64(1)
    return upload(odd.view(np.int64), device)
