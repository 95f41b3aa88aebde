"""`POST /v1/hiradix/delete`, as an endpoint plug-in of vLLM's API server."""

from __future__ import annotations

from http import HTTPStatus
from typing import Any

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse

from hiradix._base.errors import InvalidArgumentError
from hiradix.integrations._deletion_request import salt_in

ENGINE_METHOD = "hiradix_delete_tenant"
_PATH = "/v1/hiradix/delete"  # vLLM's API key guards the paths under /v1, but not /hiradix.


class Plugin:
    """vLLM loads this only if `VLLM_PLUGINS` has its name."""

    name, required_tasks = "hiradix", None

    def attach_router(self, app: FastAPI) -> None:
        app.add_api_route(_PATH, self._delete, methods=["POST"])

    async def init_state(self, engine_client: Any, state: Any, args: Any) -> None:
        self._client = engine_client

    async def _delete(self, request: Request) -> JSONResponse:
        try:
            salt = salt_in(await request.body())
        except InvalidArgumentError as error:
            return JSONResponse({"error": str(error)}, HTTPStatus.BAD_REQUEST)
        try:
            failures = await self._client.engine_core.call_utility_all_async(ENGINE_METHOD, salt)
        except Exception as error:  # vLLM has no narrower type for an engine's error.
            failures = [str(error)]
        if causes := "; ".join(sorted(set(failures) - {None})):
            cause = f"the tenant's KV may not all be gone: {causes}"
            return JSONResponse({"error": cause}, HTTPStatus.INTERNAL_SERVER_ERROR)
        return JSONResponse({"deleted": True})
