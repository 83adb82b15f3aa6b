"""The bodies of OpenAI's chat completions API, and what becomes of a request's sampling settings."""

import secrets
import time
from collections.abc import Iterator
from typing import Annotated, Any

import msgspec

from rollout.episodes.recording import ChatTurn
from rollout.errors import require
from rollout.sampling import Sampling

Positive = Annotated[int, msgspec.Meta(ge=1)]
_BOOKKEEPING = ("model", "user", "metadata", "store", "service_tier", "prompt_cache_key", "safety_identifier")
_DEFAULTS = {"parallel_tool_calls": b"true", "logprobs": b"false"}


class _StreamOptions(msgspec.Struct):
    include_usage: bool | None = None


class ChatRequest(msgspec.Struct):
    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]] | None = None
    tool_choice: str | dict[str, Any] | None = None
    response_format: dict[str, Any] | None = None
    n: int | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    max_tokens: Positive | None = None
    max_completion_tokens: Positive | None = None
    stop: str | list[str] | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[str, float] | None = None
    seed: int | None = None
    reasoning_effort: str | None = None
    # These three are vLLM's and SGLang's.
    chat_template_kwargs: dict[str, Any] | None = None
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None

    def turn_options(self) -> dict[str, Any]:
        """The keyword arguments of `Session.chat_turn`."""
        continues = self.continue_final_message
        if continues is None:
            continues = not self.add_generation_prompt
        ends_in_reply = bool(self.messages) and self.messages[-1].get("role") == "assistant"
        require(
            (continues and ends_in_reply) or not (self.continue_final_message or self.add_generation_prompt is False),
            "only an assistant message can be continued: leave out continue_final_message and add_generation_prompt",
        )
        return {
            "parse_tool_calls": self.tool_choice != "none",
            "chat_template_kwargs": {"reasoning_effort": self.reasoning_effort, **(self.chat_template_kwargs or {})},
            "continue_final_message": continues,
        }

    def sampling(self, run: Sampling) -> Sampling:
        """The run's settings. A request may end its reply earlier, which changes no token's probability."""
        require(self.n in (None, 1), "n must be 1: make one request for each reply")
        forced = "would force tokens that the model did not choose, which cannot be trained on"
        require(self.tool_choice in (None, "auto", "none"), f"tool_choice {forced}: use 'auto' or 'none'")
        require((self.response_format or {}).get("type", "text") == "text", f"response_format {forced}: leave it out")
        stops = [self.stop] if isinstance(self.stop, str) else self.stop or []
        return msgspec.structs.replace(
            run,
            max_tokens=min(filter(None, (run.max_tokens, self.max_tokens, self.max_completion_tokens))),
            stop=tuple(dict.fromkeys(filter(None, (*run.stop, *stops)))),
        )

    def overridden(self, run: Sampling) -> list[str]:
        """The request's settings that the run's override."""
        used = {name: getattr(run, name) for name in ("temperature", "top_p", "top_k", "min_p")}
        used |= {"presence_penalty": 0, "frequency_penalty": 0, "repetition_penalty": 1, "logit_bias": {}, "seed": None}
        return [name for name, value in used.items() if getattr(self, name) not in (None, value)]


def unused_fields(body: bytes) -> list[str]:
    """The fields that a request sets, and that have no effect although they could change a reply."""
    fields = msgspec.json.decode(body, type=dict[str, msgspec.Raw])
    unused = fields.keys() - {*ChatRequest.__struct_fields__, *_BOOKKEEPING}
    return sorted(
        name for name in unused if bytes(fields[name]) != _DEFAULTS.get(name) and bytes(fields[name]) != b"null"
    )


def completion_body(turn: ChatTurn, model: str) -> dict[str, Any]:
    cut = turn.completion.finish_reason == "length"
    finish_reason = "length" if cut else "tool_calls" if "tool_calls" in turn.message else "stop"
    tokens = len(turn.completion.token_ids)
    return {
        "id": f"chatcmpl-{secrets.token_hex(12)}",
        "object": "chat.completion",
        "created": int(time.time()),
        "model": model,
        "choices": [{"index": 0, "message": turn.message, "logprobs": None, "finish_reason": finish_reason}],
        "usage": {
            "prompt_tokens": turn.prompt_tokens,
            "completion_tokens": tokens,
            "total_tokens": turn.prompt_tokens + tokens,
        },
    }


def stream_events(body: dict[str, Any], request: ChatRequest) -> Iterator[bytes]:
    """A finished reply as server-sent events. Text that was sent earlier might later turn out to be a tool call."""
    (choice,) = body["choices"]
    delta = dict(choice["message"])
    if calls := delta.get("tool_calls"):
        delta["tool_calls"] = [{"index": index, **call} for index, call in enumerate(calls)]
    chunks = [
        {"choices": [{"index": 0, "delta": delta, "finish_reason": None}], "usage": None},
        {"choices": [{"index": 0, "delta": {}, "finish_reason": choice["finish_reason"]}], "usage": None},
    ]
    if request.stream_options and request.stream_options.include_usage:
        chunks.append({"choices": [], "usage": body["usage"]})
    for chunk in chunks:
        yield b"data: " + msgspec.json.encode({**body, "object": "chat.completion.chunk", **chunk}) + b"\n\n"
    yield b"data: [DONE]\n\n"


def error_body(status: int, message: str, code: str | None) -> dict[str, Any]:
    kind = "server_error" if status >= 500 else "invalid_request_error"
    return {"error": {"message": message, "type": kind, "param": None, "code": code}}
