"""Finds the Valkey server that has each key: a lone one, a Sentinel's primary or a cluster's."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from hiradix._base.errors import StorageError, missing_extra
from hiradix._storage.store import Bytes, Unusable
from hiradix._storage.stores.valkey_wire import Command, Reply, call, is_failure, receive, send

try:
    import valkey
    from valkey.connection import parse_url
    from valkey.crc import VALKEY_CLUSTER_HASH_SLOTS, key_slot
except ImportError as error:
    raise missing_extra(error, "valkey") from error

SLOTS = VALKEY_CLUSTER_HASH_SLOTS
_MOST_REDIRECTIONS = 5


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"{self.host}:{self.port}"


class Request(NamedTuple):
    """A command on one key, and the buffer for the value that it returns."""

    key: str
    command: Command
    buffer: Bytes | None = None


class Topology(NamedTuple):
    mode: str
    """`standalone`, `sentinel` or `cluster`."""
    owners: list[Address]
    """The primary of each slot."""

    @property
    def primaries(self) -> list[Address]:
        return sorted(set(self.owners))

    def owner(self, key: str) -> Address:
        return self.owners[key_slot(key.encode())]


class Nodes:
    """The servers behind a URL. After any failure, the next call asks again who has which keys.

    The client's own `ValkeyCluster` would drop `ssl_check_hostname`, and cannot fill a buffer.
    """

    def __init__(self, url: str, timeout: float) -> None:
        parts = urlsplit(url)
        login, at, hosts = parts.netloc.rpartition("@")
        options: dict[str, Any] = {"socket_timeout": timeout, "socket_connect_timeout": timeout}
        try:
            options |= parse_url(parts._replace(netloc=f"{login}{at}host").geturl())
            if parts.scheme == "valkeys":
                # The client's default takes any trusted certificate, whichever host it is for.
                options.setdefault("ssl_check_hostname", options.get("ssl_cert_reqs") != "none")
            self._service: str | None = options.pop("sentinel", None)
            self._sentinel_login = {"db": 0} | {
                name: options.pop(f"sentinel_{name}", None) for name in ("username", "password")
            }
            self._options = options | {"protocol": 2}
            valkey.ConnectionPool(**self._options).make_connection()
        except (TypeError, ValueError) as error:
            raise StorageError(f"Valkey's client does not take the URL: {error}") from None
        port = int(options.get("port", 26379 if self._service else 6379))
        named = [urlsplit(f"//{host}") for host in hosts.split(",")]
        self._named = [Address(host.hostname or "", host.port or port) for host in named]
        self._to_ask = self._named
        self._pools: dict[Address, Any] = {}
        self._topology: Topology | None = None

    def discover(self) -> Topology:
        """Ask the first server that answers who has which keys."""
        failures = []
        for address in self._to_ask:
            try:
                self._topology = topology = self._ask(address)
            except Unusable:
                raise
            except StorageError as error:
                failures.append(str(error))
            else:
                return topology
        raise StorageError("; ".join(failures))

    def run(self, requests: Sequence[Request]) -> list[Reply]:
        """Run each request where its key is, on all servers at once."""
        topology = self._topology or self.discover()
        replies: list[Reply] = [None] * len(requests)
        routes = {i: (topology.owner(request.key), False) for i, request in enumerate(requests)}
        for _ in range(_MOST_REDIRECTIONS):
            answered, routes = self._exchange(requests, routes), {}
            for index, source, reply in answered:
                replies[index] = reply
                if isinstance(reply, str) and reply.startswith(("MOVED ", "ASK ")):
                    kind, slot, place = reply.split()
                    host, _, port = place.rpartition(":")
                    target = Address(host or source.host, int(port))
                    routes[index] = target, kind == "ASK"
                    if kind == "MOVED":
                        topology.owners[int(slot)] = target
                elif is_failure(reply):
                    self._distrust(source)
                    raise StorageError(f"{source}: it answered {reply!r}")
            if not routes:
                return replies
        self._topology = None
        raise StorageError("the cluster's nodes do not agree on which of them has a key")

    @contextmanager
    def connect(self, address: Address, **changes: Any) -> Iterator[Any]:
        """A new connection, whose state no later call inherits."""
        connection = self._new_pool(address, **changes).make_connection()
        try:
            with self._blaming(address):
                yield connection
        finally:
            connection.disconnect()

    def is_failing_over(self, topology: Topology) -> bool:
        """Whether a Sentinel is replacing this primary, or has. The others learn of that later."""
        for address in self._named if topology.mode == "sentinel" else ():
            with suppress(StorageError), self.connect(address, **self._sentinel_login) as sentinel:
                reply = call(sentinel, "SENTINEL", "MASTER", self._service)
                state = dict(zip(reply[::2], reply[1::2], strict=True))
                primary = Address(state[b"ip"].decode(), int(state[b"port"]))
                if b"failover_in_progress" in state[b"flags"] or primary != topology.owners[0]:
                    return True
        return False

    def close(self) -> None:
        for pool in self._pools.values():
            pool.disconnect()

    def _exchange(
        self, requests: Sequence[Request], routes: dict[int, tuple[Address, bool]]
    ) -> list[tuple[int, Address, Reply]]:
        """Send requests along their routes, each of which is a server and whether that is still
        importing the key's slot. Returns each one's index, server and reply."""
        batches, answered = defaultdict(list), []
        for index, route in routes.items():
            batches[route].append(index)
        with ExitStack() as stack:
            connections = []
            for (address, importing), indices in batches.items():
                before = [("ASKING",)] * importing
                with self._blaming(address):
                    connections.append(stack.enter_context(self._borrow(address)))
                    commands = [c for i in indices for c in (*before, requests[i].command)]
                    send(connections[-1], commands)
            for connection, (route, indices) in zip(connections, batches.items(), strict=True):
                address, step = route[0], 1 + route[1]
                with self._blaming(address):
                    buffers = [requests[i].buffer for i in indices for _ in range(step)]
                    replies = receive(connection, buffers)[step - 1 :: step]
                answered += [(i, address, r) for i, r in zip(indices, replies, strict=True)]
        return answered

    def _ask(self, address: Address) -> Topology:
        with self.connect(address, **self._sentinel_login if self._service else {}) as connection:
            try:
                mode = hello(connection).get(b"mode", b"standalone").decode()
            except valkey.AuthenticationError:  # A Sentinel may lack its servers' password.
                with self.connect(address, username=None, password=None) as anonymous:
                    if self._service or not _is_open_sentinel(anonymous):
                        raise
                mode = "sentinel"
            if mode == "sentinel" and not self._service:
                raise Unusable("it is a Sentinel, so add ?sentinel=NAME with its service's name")
            if mode != "sentinel" and self._service:
                raise Unusable(f"{address} is no Sentinel, so leave out the option sentinel")
            if mode == "cluster":
                return self._ask_cluster(connection, address)
            if mode == "sentinel":
                found = call(connection, "SENTINEL", "GET-MASTER-ADDR-BY-NAME", self._service)
                if not found:
                    raise StorageError(f"this Sentinel has no service {self._service!r}")
                return Topology(mode, [Address(found[0].decode(), int(found[1]))] * SLOTS)
            if len(self._named) > 1:
                raise Unusable(f"{address} is a standalone server, so it must be the only host")
            return Topology(mode, [address] * SLOTS)

    def _ask_cluster(self, connection: Any, address: Address) -> Topology:
        owners: dict[int, Address] = {}
        members = []
        for first, last, *nodes in call(connection, "CLUSTER", "SLOTS"):
            # A node that gives no host is on the host that was asked.
            shard = [Address((n[0] or b"").decode() or address.host, n[1]) for n in nodes]
            owners |= dict.fromkeys(range(first, last + 1), shard[0])
            members += shard
        if len(owners) < SLOTS:
            raise StorageError(f"only {len(owners)} of the cluster's {SLOTS} slots have a node")
        known = dict.fromkeys([*self._named, *members])
        self._to_ask = [*dict.fromkeys([*filter(known.__contains__, self._to_ask), *known])]
        self._pools = {a: pool for a, pool in self._pools.copy().items() if a in known}
        return Topology("cluster", [owners[slot] for slot in range(SLOTS)])

    def _new_pool(self, address: Address, **changes: Any) -> Any:
        return valkey.ConnectionPool(**self._options | address._asdict() | changes)

    @contextmanager
    def _borrow(self, address: Address) -> Iterator[Any]:
        pool = self._pools.get(address) or self._pools.setdefault(address, self._new_pool(address))
        connection = pool.get_connection("")
        try:
            yield connection
        except BaseException:
            connection.disconnect()  # Otherwise a late reply would answer the next command.
            raise
        finally:
            pool.release(connection)

    @contextmanager
    def _blaming(self, address: Address) -> Iterator[None]:
        try:
            yield
        except Unusable:
            raise
        except (valkey.ValkeyError, OSError, StorageError) as error:
            self._distrust(address)
            raise StorageError(f"{address}: {error}") from None

    def _distrust(self, address: Address) -> None:
        """Forget the topology. Ask this server last, as it may hang, and begin with another one
        than before, which may have given a stale answer."""
        first, *others = self._to_ask
        self._topology, self._to_ask = None, sorted([*others, first], key=address.__eq__)


def memory_info(connection: Any) -> dict[str, str]:
    """The server's INFO on memory, which is empty if this user may not see it."""
    try:
        lines = call(connection, "INFO", "memory").decode().splitlines()
    except valkey.ResponseError:
        return {}
    return dict(line.split(":", 1) for line in lines if ":" in line)


def hello(connection: Any) -> dict[bytes, Any]:
    """What the server says about itself. Every user may ask, but a proxy may not understand."""
    connection.connect()
    try:
        reply = call(connection, "HELLO")
    except valkey.ResponseError:
        return {}
    return dict(zip(reply[::2], reply[1::2], strict=True)) if isinstance(reply, list) else {}


def _is_open_sentinel(connection: Any) -> bool:
    try:
        return hello(connection).get(b"mode") == b"sentinel"
    except valkey.AuthenticationError:
        return False
