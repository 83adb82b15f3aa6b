"""The entry point that makes an unmodified vLLM serve the compact protocol, or say why it cannot.

The plugin runs in vLLM's environment, so it imports nothing else of ours.
"""

from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from rollout_vllm_logprobs import log

# Under /inference, where the API key applies.
ROUTE = "/inference/v1/rollout"


async def offer(raw_request: Request) -> Response:
    return JSONResponse(raw_request.app.state.rollout_capabilities)


class Plugin:
    name = "rollout"
    required_tasks = ("generate",)

    def attach_router(self, app: FastAPI) -> None:
        app.add_api_route(ROUTE, offer, methods=["GET"])
        try:
            # Only here, because it needs modules that another vLLM may have moved.
            import rollout_vllm_routes

            rollout_vllm_routes.attach(app, ROUTE)
        except Exception as error:
            app.state.rollout_capabilities = _switched_off(error)

    async def init_state(self, engine_client: Any, state: Any, args: Any) -> None:
        if hasattr(state, "rollout_capabilities"):
            return
        try:
            import rollout_vllm_routes

            state.rollout_capabilities = await rollout_vllm_routes.start(engine_client, state, args)
        except Exception as error:
            state.rollout_capabilities = _switched_off(error)


def _switched_off(error: Exception) -> dict[str, Any]:
    log.exception("The rollout plugin is off, as it cannot generate on this vLLM")
    return {"protocol": 0, "warnings": [f"the plugin is off, as it failed: {error!r}"]}
