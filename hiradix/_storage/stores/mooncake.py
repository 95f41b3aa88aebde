"""A Mooncake cluster as a store."""

from __future__ import annotations

import logging
import mmap
import os
import re
import secrets
import threading
import time
import weakref
from collections import deque
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, urlsplit

import psutil

from hiradix._base.errors import StorageError, UnsupportedError, missing_extra
from hiradix._storage.store import Bytes, Filled, Store, StoredObject, StoreSettings
from hiradix._storage.stores.mooncake_master import Master

try:
    from mooncake.store import MooncakeDistributedStore
except ImportError as error:
    raise missing_extra(error, "mooncake") from error

logger = logging.getLogger("hiradix")

_PREFIX = "hiradix:"
_PROBE = "hiradix-probe-"  # No clear matches these keys, so ranks can clear at the same time.
_FILE = re.compile(r"hiradix_([0-9a-f]{64})")
_EVERYWHERE = ("0.0.0.0", "::")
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
_behind_etcd: dict[frozenset[tuple[str, str]], tuple[Any, list[str]]] = {}
"""For each set of options, a client and its warnings. These are shared and never closed, because
closing one holds the GIL until its watch on etcd ends, for up to 30 seconds."""


class MooncakeStore(Store):
    """A store in a Mooncake cluster. The URL's options go to the client's `setup`."""

    def __init__(self, settings: StoreSettings) -> None:
        super().__init__(settings)
        master = settings.url.partition("://")[2].partition("?")[0].rpartition("@")[2]
        options = dict(parse_qsl(urlsplit(settings.url).query))
        address = options.get("master_server_addr", master)
        self._master = Master(address, options.pop("metrics_port", None), settings.timeout)
        self._options = _DEFAULTS | options | {"master_server_addr": self._master.address}
        self._connected: Any = None
        self._connecting, self._next_setup = threading.Lock(), 0.0
        self._timeout = settings.timeout
        self._warnings: list[str] = []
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
        if not objects:
            return True
        names, buffers, sizes = zip(*objects, strict=True)
        self._lately_put.extend(names)
        addresses = [buffer.ctypes.data for buffer in buffers]
        codes = self._client().batch_put_from(_keys(names), addresses, list(sizes))
        return _FULL not in self._transferred(codes, _FULL)

    def delete(self, names: Sequence[str]) -> None:
        """Delete the objects, and their files, which the master would leave."""
        described = self._client().batch_get_replica_desc(_keys(names))
        for _ in self._tries("an object is still being written"):
            if self._remove(_keys(names)):
                break
        files = {key: file for key in described if (file := _file_of(described[key]))}
        for file in files.values():
            file.unlink(missing_ok=True)
        # A file that was unfinished at first has no path in the description.
        if (others := described.keys() - files) and (folder := self._folder_of_files()):
            for key in others:
                for file in folder.glob(f"*/*/{key.replace(':', '_')}"):
                    file.unlink(missing_ok=True)

    def scan(self, ending: str = "") -> Iterator[StoredObject]:
        if self._options.get("tenant_id", "default") != "default":
            raise UnsupportedError("Mooncake's master lists only the keys of its default tenant_id")
        for key, size in self._master.sizes(re.compile(_pattern(ending))):
            yield StoredObject(key.removeprefix(_PREFIX), size, None)

    def clear(self, ending: str = "") -> None:
        """Delete the objects and their files. A master with a `root_fs_dir` has each put followed
        by a file. Until that is written it skips the object without a word, and it never deletes
        the file. A listing needs the master's HTTP port, so this looks for the keys that it has put
        lately and those that have a file."""
        pattern = _pattern(ending)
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
        problems = super().problems()
        if self.settings.ttl is not None:
            problems.append(
                "it cannot bound the age of its objects, and so keeps them past the ttl: run "
                "`hiradix store delete` on all of it at least that often"
            )
        return problems

    def cautions(self) -> list[str]:
        self._client()
        files = (
            "a flush cannot delete the files that Mooncake keeps on disks that this machine does "
            "not mount, as with SSD offload, so delete those there"
        )
        return [*self._warnings, files]

    def close(self) -> None:
        if self._connected is not None and self._master.etcd:
            _unregister_all(self._connected, self._registered)
        elif self._connected is not None:
            self._connected.close()

    def _client(self) -> Any:
        with self._connecting:
            if self._connected is None and self._master.etcd:
                if (key := frozenset(self._options.items())) not in _behind_etcd:
                    _behind_etcd.setdefault(key, self._connect())
                self._connected, self._warnings = _behind_etcd[key]
                weakref.finalize(self, _unregister_all, self._connected, self._registered)
            elif self._connected is None:
                self._connected, self._warnings = self._connect()
        return self._connected

    def _connect(self) -> tuple[Any, list[str]]:
        """Start a client, if that is likely to succeed: its `setup` holds the GIL as it waits."""
        if time.monotonic() < self._next_setup:
            raise StorageError("Mooncake's client failed to start, and will be tried again later")
        self._master.await_answer()
        client, listening, started = MooncakeDistributedStore(), _open_ports(), time.monotonic()
        code = client.setup(self._options)
        self._next_setup = started + _REST_AFTER_SETUP * (time.monotonic() - started)
        _checked([code])
        if not (ports := ", ".join(map(str, sorted(_open_ports() - listening)))):
            return client, []
        warning = (
            f"Mooncake's client listens on every interface, now on the ports {ports}, and asks "
            "for no password, so keep this machine behind a firewall or on a private network"
        )
        logger.warning("hiradix: %s", warning)
        return client, [warning]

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
            if example := _file_of(client.get_replica_desc(first)):
                self._remove([first])
                folder = example.parents[2]  # The two levels between are digits of the key's hash.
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


def _unregister_all(client: Any, registered: dict[int, Bytes]) -> None:
    while registered:
        client.unregister_buffer(registered.popitem()[1].ctypes.data)


def _pattern(ending: str) -> str:
    """The regular expression for the keys whose names have this ending."""
    return f"^{_PREFIX}{ending.rjust(64, '?').replace('?', '[0-9a-f]')}$"


def _open_ports() -> set[int]:
    """The ports at which this process listens on every interface."""
    sockets = psutil.Process().net_connections("tcp")
    return {s.laddr.port for s in sockets if s.status == "LISTEN" and s.laddr.ip in _EVERYWHERE}


def _file_of(replicas: list[Any]) -> Path | None:
    paths = (r.get_disk_descriptor().file_path for r in replicas if r.is_disk_replica())
    return next(map(Path, paths), None)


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
