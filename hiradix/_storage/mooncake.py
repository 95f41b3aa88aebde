"""A Mooncake cluster as a store."""

from __future__ import annotations

import mmap
import os
import threading
from collections.abc import Collection, Sequence
from typing import Any
from urllib.parse import parse_qsl, urlsplit

from hiradix._errors import StorageError, missing_extra
from hiradix._storage.store import Bytes, Store

try:
    from mooncake.store import MooncakeDistributedStore
except ImportError as error:
    raise missing_extra(error, "mooncake") from error

_PREFIX = "hiradix:"
_FULL, _SHORT_BUFFER, _INCOMPLETE, _MISSING = -200, -600, -703, -704
_DEFAULTS = {
    "local_hostname": "127.0.0.1",
    "metadata_server": "P2PHANDSHAKE",
    "global_segment_size": "0",
    "protocol": "tcp",
}

_retired: list[Bytes] = []
"""A peer that has hung may write to a buffer long after the call failed, so its address is kept."""


class Mooncake(Store):
    """The URL's options are those of the client's `setup`."""

    def __init__(self, url: str) -> None:
        super().__init__()
        parts = urlsplit(url)
        master = parts.netloc.rpartition("@")[2] + ("" if parts.port else ":50051")
        self._options = _DEFAULTS | dict(parse_qsl(parts.query)) | {"master_server_addr": master}
        self._connected: Any = None
        self._connecting = threading.Lock()
        self._registered: dict[int, Bytes] = {}
        # A call spins while it waits, and so takes a core from the client's own threads.
        self._reading = threading.Semaphore(max(1, len(os.sched_getaffinity(0)) // 2))
        os.environ.setdefault("MC_TCP_ENABLE_CONNECTION_POOL", "1")  # Or each transfer connects.

    def exists(self, names: Sequence[str]) -> list[bool]:
        return [code == 1 for code in _checked(self._client().batch_is_exist(_keys(names)))]

    touch = exists  # Asking renews an object's lease, and that is what eviction goes by.

    def get(self, names: Sequence[str], buffers: Sequence[Bytes]) -> list[int | None]:
        addresses, sizes = [b.ctypes.data for b in buffers], list(map(len, buffers))
        with self._reading:
            codes = self._client().batch_get_into(_keys(names), addresses, sizes)
        codes = self._transferred(codes, _MISSING, _INCOMPLETE, _SHORT_BUFFER)
        # An object that is too long has brought no bytes, and so counts as damaged.
        return [None if code in (_MISSING, _INCOMPLETE) else max(code, 0) for code in codes]

    def put(
        self,
        names: Sequence[str],
        buffers: Sequence[Bytes],
        sizes: Sequence[int],
        chain: Collection[str],
    ) -> bool:
        addresses = [buffer.ctypes.data for buffer in buffers]
        codes = self._client().batch_put_from(_keys(names), addresses, list(sizes))
        return _FULL not in self._transferred(codes, _FULL)

    def delete(self, names: Sequence[str]) -> None:
        _checked(self._client().batch_remove(_keys(names), force=True), _MISSING, _INCOMPLETE)

    def clear(self, ending: str = "") -> None:
        pattern = f"^{_PREFIX}.*{ending.replace('?', '.')}$"
        _checked([self._client().remove_by_regex(pattern, force=True)])

    def problems(self) -> list[str]:
        self.exists(["0" * 64])
        return []

    def close(self) -> None:
        if self._connected is not None:
            self._connected.close()

    def _client(self) -> Any:
        with self._connecting:
            if self._connected is None:
                client = MooncakeDistributedStore()
                _checked([client.setup(self._options)])
                self._connected = client
        return self._connected

    def _new_staging(self, size: int) -> Bytes:
        self._unregister()
        staging = super()._new_staging(size)
        _checked([self._client().register_buffer(staging.ctypes.data, size)])
        self._registered[threading.get_ident()] = staging
        return staging

    def _unregister(self) -> None:
        self._thread.staging = ()
        if (staging := self._registered.pop(threading.get_ident(), None)) is not None:
            self._client().unregister_buffer(staging.ctypes.data)

    def _transferred(self, codes: list[int], *expected: int) -> list[int]:
        try:
            return _checked(codes, *expected)
        except StorageError:
            _retired.append(staging := self._thread.staging)
            self._unregister()
            staging.base.obj.madvise(mmap.MADV_DONTNEED)
            raise


def _keys(names: Sequence[str]) -> list[str]:
    return [_PREFIX + name for name in names]


def _checked(codes: list[int], *expected: int) -> list[int]:
    for code in codes:
        if code < 0 and code not in expected:
            raise StorageError(f"Mooncake's client returned the error {code}")
    return codes
