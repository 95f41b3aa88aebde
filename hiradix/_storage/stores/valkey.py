"""Valkey as a store: one server, a primary that Sentinels watch, or a cluster."""

from __future__ import annotations

import math
import secrets
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import islice

from hiradix._base.errors import StorageError
from hiradix._storage.store import Bytes, Filled, Store, StoredObject, StoreSettings
from hiradix._storage.stores.valkey_nodes import (
    SLOTS,
    Address,
    Nodes,
    Request,
    Topology,
    hello,
    memory_info,
)
from hiradix._storage.stores.valkey_wire import Command, Reply, call, pipeline

_PREFIX = "hiradix:"
_MOVING = "so an object may have been missed: try again once the servers have settled"


class Valkey(Store):
    def __init__(self, settings: StoreSettings) -> None:
        super().__init__(settings)
        self._nodes = Nodes(settings.url, settings.timeout)
        self._milliseconds = None if settings.ttl is None else math.ceil(settings.ttl * 1000)

    def exists(self, names: Sequence[str]) -> list[bool]:
        self._expire(names)
        return [reply == 1 for reply in self._each(names, "EXISTS")]

    def touch(self, names: Sequence[str]) -> list[bool]:
        self._expire(names)
        command = ("PEXPIRE", self._milliseconds) if self._milliseconds else ("TOUCH",)
        return [reply == 1 for reply in self._each(names, *command)]

    def get(self, names: Sequence[str], buffers: Sequence[Bytes]) -> list[int | None]:
        self._expire(names)
        keys = zip(_keys(names), buffers, strict=True)
        replies = self._nodes.run([Request(key, ("GET", key), buffer) for key, buffer in keys])
        return [reply if isinstance(reply, int) else None for reply in replies]

    def put(self, objects: Sequence[Filled], chain: Collection[str]) -> bool:
        # A plain SET would lift the expiry that another cache has given the key.
        expiry = ("PX", self._milliseconds) if self._milliseconds else ("KEEPTTL",)
        values = [(_PREFIX + name, buffer[:size].data) for name, buffer, size in objects]
        requests = [Request(key, ("SET", key, value, *expiry)) for key, value in values]
        return all(reply == 1 for reply in self._nodes.run(requests))

    def delete(self, names: Sequence[str]) -> None:
        self._each(names, "UNLINK")

    def scan(self, ending: str = "") -> Iterator[StoredObject]:
        def describe(key: bytes) -> list[Command]:  # Without NO-TOUCH, STRLEN is a use.
            return [("CLIENT", "NO-TOUCH", "ON"), ("STRLEN", key), ("OBJECT", "IDLETIME", key)]

        for key, (_, size, idle), now in self._walk(self._nodes.discover(), ending, describe):
            if isinstance(size, int) and idle is not None:
                used = now - idle if isinstance(idle, int) else None
                yield StoredObject(key.decode().removeprefix(_PREFIX), size, used)

    def clear(self, ending: str = "") -> None:
        topology = self._nodes.discover()
        for _ in self._walk(topology, ending, lambda key: [("UNLINK", key)]):
            pass
        if topology.mode != "standalone":
            for address in topology.primaries:
                self._await_replicas(topology, address)

    def problems(self) -> list[str]:
        problems, servers = [], self._memory_settings()
        for address, memory in servers.items():
            it, its = ("it", "its") if len(servers) == 1 else (address, f"{address}'s")
            if memory.get("maxmemory") == "0":
                problems.append(f"{it} has no memory limit, so it grows without end: set maxmemory")
            if (policy := memory.get("maxmemory_policy")) not in (None, "allkeys-lru"):
                problems.append(
                    f"{its} maxmemory-policy is {policy}, so it does not evict the least recently "
                    "used objects: set it to allkeys-lru"
                )
        return problems

    def cautions(self) -> list[str]:
        return [
            f"{address} does not show this user its INFO, so check yourself that it has a "
            "maxmemory, and the maxmemory-policy allkeys-lru"
            for address, memory in self._memory_settings().items()
            if "maxmemory" not in memory
        ]

    def trial_names(self) -> list[str]:
        topology = self._nodes.discover()
        return [_new_name(topology, address) for address in topology.primaries]

    def close(self) -> None:
        self._nodes.close()

    def _each(self, names: Sequence[str], command: object, *arguments: object) -> list[Reply]:
        return self._nodes.run([Request(key, (command, key, *arguments)) for key in _keys(names)])

    def _expire(self, names: Sequence[str]) -> None:
        """Delete those past the ttl, which Valkey keeps if their writer had a longer or none."""
        if self.settings.ttl is not None:
            limit = self.settings.ttl + 1  # Valkey's clock of uses ticks once a second.
            idles = zip(names, self._each(names, "OBJECT IDLETIME"), strict=True)
            self.delete([name for name, idle in idles if isinstance(idle, int) and idle > limit])

    def _walk(
        self, topology: Topology, ending: str, commands: Callable[[bytes], list[Command]]
    ) -> Iterator[tuple[bytes, list[Reply], float]]:
        """Run the commands for each key with the ending, and yield it with the replies and their
        time. Raises if a key may have moved from a server not yet listed to one that was."""
        pattern = _PREFIX + ending.rjust(64, "?").replace("?", "[0-9a-f]")
        before = self._claims(topology)
        for address in topology.primaries:
            with self._nodes.connect(address) as connection:
                cursor = None
                while cursor != b"0":
                    scan = ("SCAN", cursor or 0, "MATCH", pattern, "COUNT", 1000)
                    cursor, keys = call(connection, *scan)
                    batches = list(map(commands, keys))
                    replies = iter(pipeline(connection, [c for batch in batches for c in batch]))
                    now = time.time()
                    for key, batch in zip(keys, batches, strict=True):
                        yield key, [*islice(replies, len(batch))], now
        if self._claims(self._nodes.discover()) != before or self._nodes.is_failing_over(topology):
            raise StorageError(f"a slot or a primary has changed meanwhile, {_MOVING}")

    def _claims(self, topology: Topology) -> dict[Address, list[str]]:
        """Each primary, with its epoch and slots in a cluster. It knows these before the others do,
        and a slot that leaves and comes back raises an epoch."""
        claims: dict[Address, list[str]] = {}
        for address in topology.primaries:
            with self._nodes.connect(address) as connection:
                if hello(connection).get(b"role") == b"replica":
                    raise StorageError("it is a replica, and its primary would keep the objects")
                claims[address] = []
                if topology.mode == "cluster":
                    lines = call(connection, "CLUSTER", "NODES").decode().splitlines()
                    own = next(fields for fields in map(str.split, lines) if "myself" in fields[2])
                    claims[address] = [own[6], *own[8:]]  # A slot in brackets is being moved.
        if topology.mode == "cluster":
            ranges = [slots.split("-") for claim in claims.values() for slots in claim[1:]]
            moving = any(ends[0].startswith("[") for ends in ranges)
            if moving or sum(int(ends[-1]) - int(ends[0]) + 1 for ends in ranges) != SLOTS:
                raise StorageError(f"a slot is moving, {_MOVING}")
        return claims

    def _await_replicas(self, topology: Topology, address: Address) -> None:
        """Wait until the replicas have the deletions, which a failover would otherwise undo."""
        with self._nodes.connect(address) as connection:
            # WAIT counts the replicas that have this connection's last write, so at first all.
            if replicas := call(connection, "WAIT", 0, 0):
                key = f"{_PREFIX}probe-{{{_PREFIX}{_new_name(topology, address)}}}"
                pipeline(connection, [("SET", key, "", "PX", 1)])
                # WAIT must give up before the socket does.
                milliseconds = math.ceil(self.settings.timeout / 2 * 1000)
                if call(connection, "WAIT", replicas, milliseconds) < replicas:
                    raise StorageError("a replica lags behind, and may still have the objects")

    def _memory_settings(self) -> dict[Address, dict[str, str]]:
        """Each primary's INFO on memory, which is empty if the user may not see it."""
        found = {}
        for address in self._nodes.discover().primaries:
            with self._nodes.connect(address) as connection:
                found[address] = memory_info(connection)
        return found


def _keys(names: Sequence[str]) -> list[str]:
    return [_PREFIX + name for name in names]


def _new_name(topology: Topology, address: Address) -> str:
    """A random name whose key belongs to this primary."""
    names = iter(lambda: secrets.token_hex(32), None)
    return next(name for name in names if topology.owner(_PREFIX + name) == address)
