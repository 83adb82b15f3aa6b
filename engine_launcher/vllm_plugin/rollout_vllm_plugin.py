"""Serves the compact protocol from an unmodified vLLM.

It runs in vLLM's environment, so it imports nothing of ours. vLLM's own handler admits each request, and only
the rendering of the reply is replaced.
"""

import copy
import os
import sys
from array import array
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import suppress
from contextvars import ContextVar
from typing import Any, Literal

import msgspec
from fastapi import Depends, FastAPI, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from pydantic import Field
from vllm.entrypoints.scale_out.token_in_token_out.protocol import GenerateRequest
from vllm.entrypoints.serve.engine.protocol import ErrorResponse
from vllm.entrypoints.serve.utils.api_utils import load_aware_call, validate_json_request, with_cancellation

ROUTE = "/inference/v1/rollout"
CAPABILITIES = {"protocol": 1, "encodings": ["pairs", "packed"], "features": ["flush"]}
# Enough earlier tokens for a tokenizer to see that a token is not the start of a text.
CONTEXT_TOKENS = 12


class CompactRequest(GenerateRequest):
    encoding: Literal["pairs", "packed"] = "pairs"
    flush_tokens: int | None = Field(default=None, ge=1)


class OutputBuffer:
    """Collects a request's outputs, and renders what has not been sent yet."""

    def __init__(self, request: CompactRequest, tokenizer: Any) -> None:
        """With a `tokenizer`, text is decoded here, once for each line. Without one, it is vLLM's."""
        self.unsent = 0
        self._request = request
        self._tokenizer = tokenizer
        self._ids = array("i")
        # These run ahead of `_ids` when they come straight from the engine core.
        self._scored_ids = array("i")
        self._logprobs = array("f")
        self._text = ""
        self._decoded = 0

    def add(self, output: Any) -> None:
        if output.finish_reason == "error":
            raise RuntimeError("vLLM ended the request with an internal error")
        if output.logprobs:
            self._scored_ids.extend(output.logprobs.token_ids)
            self._logprobs.extend(output.logprobs.logprobs)
        start = len(self._ids)
        self._ids.extend(output.token_ids)
        if self._scored_ids[start : len(self._ids)] != self._ids[start:]:
            raise RuntimeError("vLLM's logprobs are not those of the tokens that it sampled")
        self.unsent += len(output.token_ids)
        self._text += output.text

    def take_logprobs(self, step: Any) -> None:
        """Takes one step's ids and logprobs from the engine core. The sampled token is in the first column."""
        token_ids, logprobs = step[0], step[1]
        for row in range(len(token_ids)):
            self._scored_ids.append(token_ids.item(row, 0))
            self._logprobs.append(logprobs.item(row, 0))

    def partial_line(self, version: str) -> bytes:
        return self._render(None, None, [{"version": version, "start": 0, "end": self.unsent}])

    def last_line(self, output: Any) -> bytes:
        sent = len(self._ids) - self.unsent
        spans = [
            {"version": span.version, "start": max(0, span.start - sent), "end": span.end - sent}
            for span in output.weight_versions or ()
            if span.end > sent
        ]
        return self._render(output.finish_reason, output.stop_reason, spans)

    def _render(self, finish_reason: str | None, stop_reason: str | int | None, spans: list[Any]) -> bytes:
        start = len(self._ids) - self.unsent
        ids, logprobs = self._ids[start:], self._logprobs[start : len(self._ids)]
        text = self._decode_new_text(finish_reason) if self._tokenizer else self._text
        choice: dict[str, Any] = {
            "index": 0,
            "finish_reason": finish_reason,
            "stop_reason": stop_reason,
            "text": text if self._request.output_mode == "text" else None,
            "weight_versions": spans,
        }
        if self._request.encoding == "packed":
            choice["packed_logprobs"] = {"token_ids": _little_endian(ids), "logprobs": _little_endian(logprobs)}
        else:
            choice["compact_logprobs"] = list(zip(logprobs, ids, strict=True))
        self.unsent, self._text = 0, ""
        return msgspec.json.encode({"choices": [choice]}) + b"\n"

    def _decode_new_text(self, finish_reason: str | None) -> str:
        end = len(self._ids) - (finish_reason == "stop")
        earlier = self._ids[max(0, self._decoded - CONTEXT_TOKENS) : self._decoded]
        context = [*self._request.token_ids[-CONTEXT_TOKENS:], *earlier][-CONTEXT_TOKENS:]
        new = self._ids[self._decoded : end].tolist()
        # Half a character at the start would make a byte-fallback tokenizer spoil all the bytes that follow it.
        while (before := self._decode(context)).startswith("\ufffd"):
            del context[0]
        whole = self._decode(context + new)
        text = whole[len(os.path.commonprefix([before, whole])) :]  # noqa: RUF071 - characters are meant
        # Half a character: this text goes out with a later line.
        if finish_reason is None and text.endswith("\ufffd"):
            return ""
        self._decoded = end
        return text

    def _decode(self, token_ids: Sequence[int]) -> str:
        return str(self._tokenizer.decode(token_ids, skip_special_tokens=True, clean_up_tokenization_spaces=False))


_current_buffer: ContextVar[OutputBuffer | None] = ContextVar("rollout_reply", default=None)


def _divert_logprobs(processor: Any) -> None:
    """Routes our requests' logprobs to their `OutputBuffer`, skipping vLLM's per-token objects and decoding.

    This uses vLLM's internals. Where a release is built otherwise, logprobs simply arrive with the outputs.
    """
    add_request = getattr(processor, "add_request", None)
    if add_request is None:
        return

    def add_and_divert(request: Any, *arguments: Any, **options: Any) -> Any:
        result = add_request(request, *arguments, **options)
        if buffer := _current_buffer.get():
            with suppress(AttributeError, KeyError):
                logprobs = processor.request_states[request.request_id].logprobs_processor
                logprobs._update_sample_logprobs = buffer.take_logprobs
        return result

    processor.add_request = add_and_divert


def _little_endian(values: "array[Any]") -> bytes:
    if sys.byteorder == "big":
        values.byteswap()
    return values.tobytes()


def _unsupported(request: CompactRequest) -> str | None:
    parameters = request.sampling_params
    if parameters.n != 1 or parameters.logprobs not in (None, 0) or parameters.prompt_logprobs is not None:
        return "this route gives one sample with logprobs: 0. For more, use /inference/v1/generate"
    return "this route does not stream: set flush_tokens" if request.stream else None


def _take_over_text(request: CompactRequest) -> bool:
    """Turns vLLM's detokenizer off where possible, and returns whether the plugin must decode the text.

    vLLM decodes token by token. That is needed only for stop strings and for unusual text options.
    """
    parameters = request.sampling_params
    if parameters.stop or parameters.include_stop_str_in_output or not parameters.skip_special_tokens:
        return False
    parameters.detokenize = False
    return bool(request.output_mode == "text")


async def _flushed_lines(
    buffer: OutputBuffer, first: Any, results: AsyncGenerator[Any, None], engine: Any, version: str, every: int
) -> AsyncIterator[bytes]:
    """Yields the reply as NDJSON lines, each of about `every` tokens.

    vLLM gives version spans only at the end. So lines go out early only while the version stays the same.
    """
    result, same_version = first, True
    try:
        while True:
            buffer.add(result.outputs[0])
            if result.finished:
                yield buffer.last_line(result.outputs[0])
                return
            if buffer.unsent >= every and same_version:
                same_version = await engine.get_weight_version() == version
                if same_version:
                    yield buffer.partial_line(version)
            result = await anext(results)
    except Exception as error:
        yield msgspec.json.encode({"error": {"message": f"{type(error).__name__}: {error}"}}) + b"\n"
    finally:
        # After a disconnect, this aborts the request.
        await results.aclose()


async def offer() -> Response:
    return JSONResponse(CAPABILITIES)


@with_cancellation
@load_aware_call
async def generate(request: CompactRequest, raw_request: Request) -> Response:
    handler = raw_request.app.state.rollout_handler
    if reason := _unsupported(request):
        return _error(handler.create_error_response(reason))
    parameters = request.sampling_params
    parameters.logprobs, parameters.flat_logprobs = 0, True
    buffer = OutputBuffer(request, handler.engine_client.renderer.tokenizer if _take_over_text(request) else None)
    if request.flush_tokens:
        request.stream, parameters.stream_interval = True, request.flush_tokens
        version = await handler.engine_client.get_weight_version()

    results = await handler.serve_tokens(request, raw_request)
    if isinstance(results, ErrorResponse):
        return _error(results)
    # Awaited before the reply starts, so that a request that vLLM refuses gets its status code.
    marker = _current_buffer.set(buffer)
    try:
        first = await anext(results)
    finally:
        _current_buffer.reset(marker)
    if request.flush_tokens and not first.finished:
        lines = _flushed_lines(buffer, first, results, handler.engine_client, version, request.flush_tokens)
        return StreamingResponse(lines, media_type="application/x-ndjson")
    # Run to its end, since closing it early would count as an abort.
    await anext(results, None)
    handler._raise_if_error(first.outputs[0].finish_reason, first.request_id)
    buffer.add(first.outputs[0])
    return Response(buffer.last_line(first.outputs[0]), media_type="application/json")


def _error(error: ErrorResponse) -> Response:
    return JSONResponse(error.model_dump(), status_code=error.error.code)


class Plugin:
    name = "rollout"
    required_tasks = ("generate",)

    def attach_router(self, app: FastAPI) -> None:
        # Under /inference, where the API key applies.
        app.add_api_route(ROUTE, offer, methods=["GET"])
        app.add_api_route(ROUTE, generate, methods=["POST"], dependencies=[Depends(validate_json_request)])

    async def init_state(self, engine_client: Any, state: Any, args: Any) -> None:
        def unrendered(request: Any, results: Any, *_: Any, **__: Any) -> Any:
            return results

        async def unrendered_when_awaited(request: Any, results: Any, *_: Any, **__: Any) -> Any:
            return results

        _divert_logprobs(getattr(engine_client, "output_processor", None))
        handler = state.rollout_handler = copy.copy(state.serving_tokens)
        handler.serve_tokens_stream_generator = unrendered
        handler.serve_tokens_full_generator = unrendered_when_awaited
