"""A Valkey server as a store."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import Any, BinaryIO
from urllib.parse import parse_qsl, urlsplit

from hiradix._base.errors import StorageError, missing_extra
from hiradix._storage.store import Bytes, Filled, Store, StoredObject, StoreSettings, Unusable

try:
    import valkey
except ImportError as error:
    raise missing_extra(error, "valkey") from error

_PREFIX = "hiradix:"
_MODES = {b"cluster": "a node of a Valkey Cluster", b"sentinel": "a Sentinel"}


class Valkey(Store):
    def __init__(self, settings: StoreSettings) -> None:
        super().__init__(settings)
        url, timeout = settings.url, settings.timeout
        options: dict[str, Any] = {"socket_timeout": timeout, "socket_connect_timeout": timeout}
        parts = urlsplit(url)
        if parts.scheme == "valkeys":
            # The client's default takes any trusted certificate, whichever host it is for.
            options["ssl_check_hostname"] = ("ssl_cert_reqs", "none") not in parse_qsl(parts.query)
        try:
            self._client: Any = valkey.Valkey.from_url(
                url, protocol=2, valkey_connect_func=_greet, **options
            )
            self._client.connection_pool.make_connection()
        except (TypeError, ValueError) as error:
            raise StorageError(f"Valkey's client does not take the URL: {error}") from None

    def exists(self, names: Sequence[str]) -> list[bool]:
        return self._ask_each("EXISTS", names)

    def touch(self, names: Sequence[str]) -> list[bool]:
        return self._ask_each("TOUCH", names)

    def get(self, names: Sequence[str], buffers: Sequence[Bytes]) -> list[int | None]:
        with self._send([("GET", _PREFIX + name) for name in names]) as replies:
            return [_read_value(replies, buffer) for buffer in buffers]

    def put(self, objects: Sequence[Filled], chain: Collection[str]) -> bool:
        commands = [("SET", _PREFIX + name, buffer[:size].data) for name, buffer, size in objects]
        with self._send(commands) as replies:
            return all([_read_line(replies) == b"OK" for _ in objects])  # noqa: C419

    def delete(self, names: Sequence[str]) -> None:
        self._client.unlink(*(_PREFIX + name for name in names))

    def scan(self, ending: str = "") -> Iterator[StoredObject]:
        raise StorageError("it cannot list its objects")

    def clear(self, ending: str = "") -> None:
        with self._connection() as connection:
            if _hello(connection).get(b"role") == b"replica":
                raise StorageError("it is a replica, and its primary would keep the objects")
        keys = self._client.scan_iter(match=f"{_PREFIX}*{ending}", count=1000)
        while batch := list(islice(keys, 1000)):
            self._client.unlink(*batch)

    def problems(self) -> list[str]:
        memory, problems = self._client.info("memory"), []
        if not memory["maxmemory"]:
            problems.append("it has no memory limit, so it grows without end: set maxmemory")
        if (policy := memory["maxmemory_policy"]) != "allkeys-lru":
            problems.append(
                f"its maxmemory-policy is {policy}, so it does not evict the least recently used "
                "objects: set it to allkeys-lru"
            )
        return problems

    def close(self) -> None:
        self._client.connection_pool.disconnect()

    def _ask_each(self, command: str, names: Sequence[str]) -> list[bool]:
        with self._send([(command, _PREFIX + name) for name in names]) as replies:
            return [_read_line(replies) == b"1" for _ in names]

    @contextmanager
    def _send(self, commands: Sequence[tuple[object, ...]]) -> Iterator[BinaryIO]:
        """Send commands, and yield the raw replies. The client would parse those under the GIL, and
        copy each value three times."""
        with self._connection() as connection:
            connection.send_packed_command(connection.pack_commands(commands))
            with connection._sock.makefile("rb") as replies:  # noqa: SLF001
                yield replies

    @contextmanager
    def _connection(self) -> Iterator[Any]:
        pool = self._client.connection_pool
        connection = pool.get_connection("")
        try:
            yield connection
        except BaseException:
            connection.disconnect()  # Otherwise a late reply would answer the next command.
            raise
        finally:
            pool.release(connection)


def _greet(connection: Any) -> None:
    """Log in, and refuse a server that does not have all the keys. Each new connection asks,
    because the server may have been down at the start, or have been replaced since."""
    connection.on_connect()
    if kind := _MODES.get(_hello(connection).get(b"mode", b"")):
        connection.disconnect()
        raise Unusable(f"it is {kind}, and hiradix needs the address of a standalone server")


def _hello(connection: Any) -> dict[bytes, Any]:
    """What the server says about itself. Every user may ask, but a proxy may not understand."""
    connection.send_command("HELLO", check_health=False)
    try:
        reply = connection.read_response(disable_decoding=True)
    except valkey.ResponseError:
        return {}
    return dict(zip(reply[::2], reply[1::2], strict=True)) if isinstance(reply, list) else {}


def _read_line(replies: BinaryIO) -> bytes:
    line = replies.readline()
    if not line.endswith(b"\r\n") or line.startswith(b"-"):
        raise StorageError(f"Valkey answered {line!r}")
    return line[1:-2]


def _read_value(replies: Any, buffer: Bytes) -> int | None:
    if (size := int(_read_line(replies))) < 0:
        return None
    taken: int = replies.readinto(buffer[:size].data)
    if len(replies.read(size - taken + 2)) != size - taken + 2:
        raise StorageError("Valkey has closed the connection")
    return taken
