"""Commands on one connection of Valkey's client."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

from hiradix._base.errors import StorageError
from hiradix._storage.store import Bytes

Command: TypeAlias = tuple[object, ...]
Reply: TypeAlias = int | str | None
"""A number, the bytes that a value has brought, or 1 for OK. Text is an error, and None is nil."""


def call(connection: Any, *command: object) -> Any:
    """Run one command, and return its reply as the client parses it, in bytes."""
    connection.send_command(*command)
    return connection.read_response(disable_decoding=True)


def send(connection: Any, commands: Sequence[Command]) -> None:
    connection.send_packed_command(connection.pack_commands(commands))


def receive(connection: Any, buffers: Sequence[Bytes | None]) -> list[Reply]:
    """Read a reply for each buffer, and a value straight into it. The client would parse the
    replies under the GIL, and copy each value three times."""
    with connection._sock.makefile("rb") as stream:  # noqa: SLF001
        return [_read(stream, buffer) for buffer in buffers]


def pipeline(connection: Any, commands: Sequence[Command]) -> list[Reply]:
    """Run commands on this very server, without following a key that has left it."""
    send(connection, commands)
    replies = receive(connection, [None] * len(commands))
    for reply in filter(is_failure, replies):
        raise StorageError(f"it answered {reply!r}")
    return replies


def is_failure(reply: Reply) -> bool:
    """Whether it is an error, other than that the server is full or keeps no times of use."""
    return isinstance(reply, str) and not reply.startswith(("OOM ", "ERR An LFU maxmemory policy"))


def _read(stream: Any, buffer: Bytes | None) -> Reply:
    line: bytes = stream.readline()
    if not line.endswith(b"\r\n"):
        raise StorageError("the connection was closed")
    kind, rest = line[:1], line[1:-2]
    if kind == b"-":
        return rest.decode(errors="replace")
    if kind == b"+":
        return 1
    if kind == b":":
        return int(rest)
    if (size := int(rest)) < 0:
        return None
    taken: int = 0 if buffer is None else stream.readinto(buffer[:size].data)
    if len(stream.read(size - taken + 2)) != size - taken + 2:
        raise StorageError("the connection was closed")
    return taken
