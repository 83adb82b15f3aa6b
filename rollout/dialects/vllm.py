"""vLLM's token and control routes, and the compact protocol where a server offers it."""

import asyncio
from pathlib import Path
from typing import Any, Self

import msgspec

from rollout.dialects.base import Dialect, Preferences, Request
from rollout.errors import EngineError, RefusedError
from rollout.replies import Reply, parse_reply
from rollout.transport import Link

COMPACT_ROUTE = "/inference/v1/rollout"
STOCK_ROUTE = "/inference/v1/generate"
CACHE_RESET_DELAYS = (0.05, 0.2, 1.0, 3.0, 0.0)


class _Offer(msgspec.Struct):
    protocol: int
    encodings: list[str] = []
    features: list[str] = []


class _ModelCard(msgspec.Struct):
    id: str
    root: str | None = None
    max_model_len: int | None = None


class _ModelList(msgspec.Struct):
    data: list[_ModelCard]


class _WeightInfo(msgspec.Struct):
    weight_version: str | None = None


class VllmDialect(Dialect):
    def __init__(
        self, link: Link, preferences: Preferences, card: _ModelCard, offer: _Offer | None, label: str | None
    ) -> None:
        self._link = link
        self._engine_text = preferences.engine_text
        # `id` may be an alias, and `root` may be a folder on another machine.
        root = Path(card.root or card.id)
        self.model = card.id if root.is_absolute() and not root.is_dir() else str(root)
        self.context_length = card.max_model_len
        self.version_label = label
        self.route = STOCK_ROUTE
        self._reply_fields = {"output_mode": "text" if preferences.engine_text else "tokens"}
        self._flush_tokens = None
        if offer and offer.protocol == 1:
            encodings = [name for name in (preferences.encoding, "pairs") if name in offer.encodings]
            if encodings:
                self.route = COMPACT_ROUTE
                self._reply_fields["encoding"] = encodings[0]
                self._flush_tokens = preferences.flush_tokens if "flush" in offer.features else None

    @classmethod
    async def open(cls, link: Link, preferences: Preferences) -> Self:
        models = await link.get("/v1/models", _ModelList)
        if not models or not models.data:
            raise RefusedError("/v1/models lists no model: check that the URL is an inference engine's")
        offer = await link.get(COMPACT_ROUTE, _Offer)
        info = await link.get("/weight_info", _WeightInfo)
        return cls(link, preferences, models.data[0], offer, info.weight_version if info else None)

    def encode(self, request: Request) -> bytes:
        sampling = request.sampling
        body: dict[str, Any] = {
            "request_id": request.id,
            "token_ids": request.token_ids,
            # Neutral values are sent too: an engine may fill what is left out from the model's own defaults.
            "sampling_params": {
                "n": 1,
                "logprobs": 0,
                "max_tokens": request.max_tokens,
                "min_tokens": 0,
                "seed": request.seed,
                "temperature": float(sampling.temperature),
                "top_k": int(sampling.top_k),
                "top_p": float(sampling.top_p),
                "min_p": float(sampling.min_p),
                "repetition_penalty": 1.0,
                "presence_penalty": 0.0,
                "frequency_penalty": 0.0,
                "stop": sampling.stop,
                "stop_token_ids": [int(token_id) for token_id in sampling.stop_token_ids],
                "ignore_eos": sampling.ignore_eos,
                "detokenize": self._engine_text or bool(sampling.stop),
                "skip_special_tokens": True,
                "include_stop_str_in_output": False,
            },
            **self._reply_fields,
        }
        if self._flush_tokens and request.max_tokens > self._flush_tokens:
            body["flush_tokens"] = self._flush_tokens
        return msgspec.json.encode(body)

    def parse(self, body: bytes, width: int) -> Reply:
        return parse_reply(body, width)

    async def abort(self, request_id: str) -> None:
        await self._link.post("/inference/v1/abort_requests", {"request_ids": [f"generate-tokens-{request_id}"]})

    async def pause(self) -> None:
        try:
            await self._link.post("/pause?mode=abort")
        except RefusedError as error:
            raise RefusedError(f"{error}. To update weights, start vLLM with VLLM_SERVER_DEV_MODE=1") from None

    async def load_weights(self, path: str, version: int) -> None:
        await self._link.post("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": path}})
        await self._reset_prefix_cache()
        await self._link.post("/update_weight_version", {"new_version": str(version)})

    async def resume(self) -> None:
        await self._link.post("/resume")

    async def _reset_prefix_cache(self) -> None:
        # A refusal comes as HTTP 200, and lasts while aborted requests still hold their blocks.
        for delay in CACHE_RESET_DELAYS:
            reply = await self._link.post("/reset_prefix_cache")
            if not isinstance(reply, dict) or reply.get("success", True):
                return
            await asyncio.sleep(delay)
        raise EngineError(f"/reset_prefix_cache kept answering {reply}: stop other clients of this engine")
