"""A Mooncake cluster as a store."""

from __future__ import annotations

import mmap
import os
import re
import secrets
import socket
import threading
import time
from collections import deque
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, urlsplit

from hiradix._base.errors import StorageError, missing_extra
from hiradix._storage.store import Bytes, Filled, Store, StoredObject, StoreSettings

try:
    from mooncake.store import MooncakeDistributedStore
except ImportError as error:
    raise missing_extra(error, "mooncake") from error

_PREFIX = "hiradix:"
_PROBE = "hiradix-probe-"  # No clear matches these keys, so ranks can clear at the same time.
_FILE = re.compile(r"hiradix_([0-9a-f]{64})")
_EMPTY_CALL = b"\x15" + bytes(19)  # The header of a call of no function, which a master rejects.
_MOST_REMEMBERED = 1 << 14  # Far more than the puts whose files can be unfinished at one time.
_REST_AFTER_SETUP = 20  # So that setups that fail stop Python for a twentieth of the time at most.
_FULL, _SHORT_BUFFER, _INCOMPLETE, _MISSING = -200, -600, -703, -704
_DEFAULTS = {
    "local_hostname": "127.0.0.1",
    "metadata_server": "P2PHANDSHAKE",
    "global_segment_size": "0",
    "protocol": "tcp",
}

_retired: list[Bytes] = []
"""The memory of failed calls. It stays mapped, as a peer that has hung may write to it later."""


class MooncakeStore(Store):
    """A store in a Mooncake cluster. The URL's options go to the client's `setup`."""

    def __init__(self, settings: StoreSettings) -> None:
        super().__init__(settings)
        url, timeout = settings.url, settings.timeout
        parts = urlsplit(url)
        master = parts.netloc.rpartition("@")[2] + ("" if parts.port else ":50051")
        self._options = _DEFAULTS | dict(parse_qsl(parts.query)) | {"master_server_addr": master}
        self._connected: Any = None
        self._connecting, self._next_setup = threading.Lock(), 0.0
        self._master, self._timeout = (parts.hostname, parts.port or 50051), timeout
        self._lately_put: deque[str] = deque(maxlen=_MOST_REMEMBERED)
        self._registered: dict[int, Bytes] = {}
        # A call spins while it waits, and so takes a core from the client's own threads.
        self._reading = threading.Semaphore(max(1, len(os.sched_getaffinity(0)) // 2))
        # Without the pool, each transfer opens a connection.
        os.environ.setdefault("MC_TCP_ENABLE_CONNECTION_POOL", "1")
        # By default `setup` tries 20 times. The second try is for a local port that was taken.
        os.environ.setdefault("MC_STORE_CLIENT_SETUP_RETRIES", "2")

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

    def put(self, objects: Sequence[Filled], chain: Collection[str]) -> bool:
        names, buffers, sizes = zip(*objects, strict=True)
        self._lately_put.extend(names)
        addresses = [buffer.ctypes.data for buffer in buffers]
        codes = self._client().batch_put_from(_keys(names), addresses, list(sizes))
        return _FULL not in self._transferred(codes, _FULL)

    def delete(self, names: Sequence[str]) -> None:
        for _ in self._tries("an object is still being written"):
            if self._remove(_keys(names)):
                return

    def scan(self, ending: str = "") -> Iterator[StoredObject]:
        raise StorageError("it cannot list its objects")

    def clear(self, ending: str = "") -> None:
        """Delete the objects and their files. A master with a `root_fs_dir` has each put followed
        by a file. Until that is written it skips the object without a word, and it never deletes
        the file. No client can list the keys, so this looks for those that it has put lately and
        those that have a file."""
        pattern = f"^{_PREFIX}.*{ending.replace('?', '.')}$"
        # This comes first, so that most objects go even if the rest fails.
        _checked([self._client().remove_by_regex(pattern, force=True)])
        folder, covered = self._folder_of_files(), re.compile(pattern).match
        for _ in self._tries("some objects are still being written"):
            _checked([self._client().remove_by_regex(pattern, force=True)])
            files = _files(folder) if folder else {}
            names = [name for name in {*self._lately_put.copy(), *files} if covered(_PREFIX + name)]
            if not (names and any(self.exists(names))):
                break
        for name in files.keys() & names:
            files[name].unlink(missing_ok=True)

    def problems(self) -> list[str]:
        self.exists(["0" * 64])
        return []

    def close(self) -> None:
        if self._connected is not None:
            self._connected.close()

    def _client(self) -> Any:
        with self._connecting:
            if self._connected is None:
                self._connected = self._connect()
        return self._connected

    def _connect(self) -> Any:
        """Start a client, if that is likely to succeed: its `setup` holds the GIL as it waits."""
        if time.monotonic() < self._next_setup:
            raise StorageError("Mooncake's client failed to start, and will be tried again later")
        self._await_master()
        client, started = MooncakeDistributedStore(), time.monotonic()
        code = client.setup(self._options)
        self._next_setup = started + _REST_AFTER_SETUP * (time.monotonic() - started)
        _checked([code])
        return client

    def _await_master(self) -> None:
        """Wait for an answer of the master, since one that hangs still accepts connections."""
        try:
            with socket.create_connection(self._master, self._timeout) as master:
                if os.environ.get("MC_RPC_PROTOCOL") != "rdma":  # That starts in another way.
                    master.sendall(_EMPTY_CALL)
                    if master.recv(4096)[:1] != _EMPTY_CALL[:1]:
                        raise StorageError("what answers at its address is no Mooncake master")
        except OSError as error:
            raise StorageError(f"Mooncake's master does not answer: {error}") from None

    def _remove(self, keys: list[str]) -> bool:
        """Remove the keys, and return whether all are gone. One that is being written stays."""
        codes = self._client().batch_remove(keys, force=True)
        return _INCOMPLETE not in _checked(codes, _MISSING, _INCOMPLETE)

    def _folder_of_files(self) -> Path | None:
        """Where clients write the files of objects, if the master tells them to.

        Only an object with a finished file shows that, and only a removal shows that a file is
        unfinished. So this puts two, and looks at the first once the second could be removed.
        """
        client = self._client()
        first, second = keys = [_PROBE + secrets.token_hex(16) for _ in range(2)]
        for _ in self._tries("there is no room for an object that would show where its files are"):
            if all(_checked([client.put(key, b"?")], _FULL) != [_FULL] for key in keys):
                break
        unfinished = False
        for _ in self._tries("its files are still being written"):
            if not self._remove([second]):
                unfinished = True
                continue
            for replica in client.get_replica_desc(first):
                if replica.is_disk_replica():
                    self._remove([first])
                    # The two levels between are digits of the key's hash.
                    folder = Path(replica.get_disk_descriptor().file_path).parents[2]
                    files = [file for key in keys for file in folder.glob(f"*/*/{key}")]
                    if len(files) != len(keys):
                        raise StorageError(f"its files are not to be found in {str(folder)!r}")
                    for file in files:
                        file.unlink()
                    return folder
            if not unfinished and self._remove([first]):
                break
            unfinished = True
        return None

    def _tries(self, complaint: str) -> Iterator[None]:
        """Yield once for each try, with pauses between them, and raise at the timeout."""
        deadline = time.monotonic() + self._timeout
        while True:
            yield
            if time.monotonic() > deadline:
                raise StorageError(f"{complaint} after {self._timeout:g} s")
            time.sleep(0.02)

    def _new_memory(self, size: int) -> Bytes:
        self._unregister()
        memory = super()._new_memory(size)
        _checked([self._client().register_buffer(memory.ctypes.data, size)])
        self._registered[threading.get_ident()] = memory
        return memory

    def _unregister(self) -> None:
        self._thread.memory = ()
        if (memory := self._registered.pop(threading.get_ident(), None)) is not None:
            self._client().unregister_buffer(memory.ctypes.data)

    def _transferred(self, codes: list[int], *expected: int) -> list[int]:
        try:
            return _checked(codes, *expected)
        except StorageError:
            _retired.append(memory := self._thread.memory)
            self._unregister()
            memory.base.obj.madvise(mmap.MADV_DONTNEED)
            raise


def _keys(names: Sequence[str]) -> list[str]:
    return [_PREFIX + name for name in names]


def _files(folder: Path) -> dict[str, Path]:
    """Each object's file, by its name. Unlike `glob`, this raises if a folder is unreadable."""
    leaves = (leaf for top in folder.iterdir() if top.is_dir() for leaf in top.iterdir())
    files = (file for leaf in leaves if leaf.is_dir() for file in leaf.iterdir())
    return {match[1]: file for file in files if (match := _FILE.fullmatch(file.name))}


def _checked(codes: list[int], *expected: int) -> list[int]:
    for code in codes:
        if code < 0 and code not in expected:
            raise StorageError(f"Mooncake's client returned the error {code}")
    return codes
