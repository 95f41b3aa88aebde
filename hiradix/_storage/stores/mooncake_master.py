"""What hiradix asks of a Mooncake master without its client: whether it is up, and its keys."""

from __future__ import annotations

import json
import os
import re
import socket
from base64 import b64decode, b64encode
from collections.abc import Iterator
from contextlib import closing, contextmanager
from http.client import HTTPConnection, HTTPException, HTTPResponse
from itertools import islice
from urllib.parse import urlsplit

from hiradix._base.errors import StorageError, UnsupportedError

_ETCD = "etcd://"
_EMPTY_CALL = b"\x15" + bytes(19)  # The header of a call of no function, which a master rejects.
_KEYS_IN_A_QUERY = 500
_SIZES = {
    "values": "size_",
    "nof_values": "size_",
    "disk_values": "object_size",
    "local_disk_values": "object_size",
}
"""For each kind of replica in the master's description of a key, the field with its size."""


class Master:
    """A master at `host[:port]`, or the one that leads at `etcd://host:port;host:port`."""

    def __init__(self, address: str, metrics_port: str | None, timeout: float) -> None:
        self.address = address.removesuffix("/")
        """The address as the client's `setup` takes it."""
        self.etcd: list[tuple[str, int]] = []
        """The endpoints of etcd, if the master is behind it."""
        if self.address.startswith(_ETCD):
            self.etcd = list(map(_endpoint, re.split("[;,]", self.address.removeprefix(_ETCD))))
        else:
            self.address += "" if re.search(r":\d+$", self.address) else ":50051"
            _endpoint(self.address)
        if metrics_port and not (metrics_port.isdecimal() and 0 < int(metrics_port) < 1 << 16):
            raise StorageError(f"metrics_port must be a port, got {metrics_port!r}")
        self._metrics_port, self._timeout = int(metrics_port or 0), timeout

    def await_answer(self) -> None:
        """Wait for an answer of the master, since one that hangs still accepts connections."""
        try:
            with socket.create_connection(self._leader(), self._timeout) as master:
                if os.environ.get("MC_RPC_PROTOCOL") != "rdma":  # That starts in another way.
                    master.sendall(_EMPTY_CALL)
                    if master.recv(4096)[:1] != _EMPTY_CALL[:1]:
                        raise StorageError("what answers at its address is no Mooncake master")
        except OSError as error:
            raise StorageError(f"Mooncake's master does not answer: {error}") from None

    def sizes(self, pattern: re.Pattern[str]) -> Iterator[tuple[str, int]]:
        """Yield the keys that match, with their sizes. The client's queries would renew leases."""
        if not self._metrics_port:
            raise UnsupportedError(
                "only the HTTP port of Mooncake's master lists its objects: add the master's "
                "--metrics_port to the URL, as in ?metrics_port=9003"
            )
        place = self._leader()[0], self._metrics_port
        with _request(place, "/get_all_keys", self._timeout) as listing:
            lines = (line.decode(errors="replace").removesuffix("\n") for line in listing)
            keys = filter(pattern.match, lines)
            while batch := ",".join(islice(keys, _KEYS_IN_A_QUERY)):
                with _request(place, f"/batch_query_keys?keys={batch}", self._timeout) as reply:
                    described = json.load(reply)["data"]
                for key, kinds in described.items():
                    sizes = [
                        r[size] for kind, size in _SIZES.items() for r in kinds.get(kind) or ()
                    ]
                    if kinds["error"] != "OBJECT_NOT_FOUND":  # An unfinished one has no size yet.
                        yield key, max(sizes, default=0)
            if listing.length:
                raise StorageError("the list of keys has broken off")

    def _leader(self) -> tuple[str, int]:
        if not self.etcd:
            return _endpoint(self.address)
        cluster = os.environ.get("MC_STORE_CLUSTER_ID") or "mooncake_cluster"
        key = f"mooncake-store/{cluster.removesuffix('/')}/master_view"
        query, failures = json.dumps({"key": b64encode(key.encode()).decode()}), []
        for place in self.etcd:
            try:
                with _request(place, "/v3/kv/range", self._timeout / len(self.etcd), query) as got:
                    entries = json.load(got).get("kvs")
            except StorageError as error:
                failures.append(str(error))
                continue
            if not entries:
                raise StorageError(f"etcd names no master under {key!r}")
            return _endpoint(b64decode(entries[0]["value"]).decode())
        raise StorageError(f"etcd does not answer: {'; '.join(failures)}")


def _endpoint(text: str) -> tuple[str, int]:
    try:
        parts = urlsplit(f"//{text}")
        if parts.hostname and parts.port and parts.netloc == text:
            return parts.hostname, parts.port
    except ValueError:
        pass
    raise StorageError("Mooncake's master must be host[:port], or etcd://host:port;host:port")


@contextmanager
def _request(
    place: tuple[str, int], path: str, timeout: float, body: str | None = None
) -> Iterator[HTTPResponse]:
    """Ask over HTTP. `urlopen` would use a proxy, which Mooncake's client does not."""
    try:
        with closing(HTTPConnection(*place, timeout=timeout)) as connection:
            connection.request("POST" if body else "GET", path, body)
            with connection.getresponse() as response:
                if response.status != 200:
                    raise HTTPException(f"it answered {response.status} {response.reason}")
                yield response
    except (OSError, HTTPException, ValueError) as error:
        raise StorageError(f"{place[0]}:{place[1]}: {error}") from None
