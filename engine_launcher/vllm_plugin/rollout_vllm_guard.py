"""Middleware that requires the API key on every route but /health. vLLM leaves its weight and RPC routes open.

It runs in vLLM's environment, so it imports nothing of ours.
"""

import os
import secrets
from typing import Any

from fastapi.responses import JSONResponse


class RequireKey:
    def __init__(self, app: Any) -> None:
        self._app = app
        self._expected = f"Bearer {os.environ['VLLM_API_KEY']}".encode()

    async def __call__(self, scope: dict[str, Any], receive: Any, send: Any) -> None:
        given = dict(scope.get("headers", ())).get(b"authorization", b"")
        if scope["type"] == "lifespan" or scope["path"] == "/health" or secrets.compare_digest(given, self._expected):
            await self._app(scope, receive, send)
        else:
            await JSONResponse({"error": "Unauthorized"}, status_code=401)(scope, receive, send)
