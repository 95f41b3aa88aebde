"""`POST /hiradix/delete`, in the processes that serve HTTP.

It leads all ranks through a deletion's steps, with the messages of SGLang's `collective_rpc`.
"""

from __future__ import annotations

import asyncio
import sys
import uuid
from http import HTTPStatus
from typing import Any

from fastapi import Request
from fastapi.responses import JSONResponse
from sglang.srt.managers.io_struct import RpcReqInput
from sglang.srt.utils.auth import AUTH_LEVELS

from hiradix._base.errors import InvalidArgumentError
from hiradix.integrations._deletion_request import salt_in

METHOD = "hiradix_delete"
PENDING = "pending"
"""A scheduler's message while some of its ranks have no outcome yet."""

_PATH = "/hiradix/delete"
_SECONDS_BETWEEN_QUESTIONS = 0.05


def add_route(manager: Any) -> None:
    """Add the route for this tokenizer manager, unless it is that of an engine without HTTP."""

    async def delete(request: Request) -> JSONResponse:
        try:
            salt = salt_in(await request.body())
        except InvalidArgumentError as error:
            return JSONResponse({"error": str(error)}, HTTPStatus.BAD_REQUEST)
        if failures := await asyncio.shield(_delete(manager, salt)):
            cause = f"the tenant's KV may not all be gone: {'; '.join(failures)}"
            return JSONResponse({"error": cause}, HTTPStatus.INTERNAL_SERVER_ERROR)
        return JSONResponse({"deleted": True})

    if server := sys.modules.get("sglang.srt.entrypoints.http_server"):
        # A route that is not declared would be open to every client's key.
        AUTH_LEVELS[_PATH] = AUTH_LEVELS["/hicache/storage-backend/clear"]
        server.app.add_api_route(_PATH, delete, methods=["POST"])


async def _delete(manager: Any, salt: str) -> list[str]:
    """Delete the tenant, and return the causes of failure."""
    name = uuid.uuid4().hex

    async def send(step: str) -> list[str]:
        parameters = {"step": step, "salt": salt, "name": name}
        replies = await manager.rpc_communicator(RpcReqInput(method=METHOD, parameters=parameters))
        return sorted({reply.message for reply in replies if not reply.success})

    manager.auto_create_handle_loop()
    await send("begin")
    while PENDING in (failures := await send("ask")):
        await asyncio.sleep(_SECONDS_BETWEEN_QUESTIONS)
    return failures or await send("end")
