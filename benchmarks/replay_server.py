"""A server that replays prepared bodies, in the shapes that vLLM and our plugin send. It runs no model.

The first part of the path says what kind of server it is, so that the client finds its route as it would there.
"""

import asyncio
import functools
import json
from multiprocessing.connection import Connection
from typing import Any

import msgspec
import numpy as np
from aiohttp import web

from rollout.model import load_tokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHARACTERS_PER_TOKEN = 5


@functools.cache
def vocabulary() -> dict[int, str]:
    """Tokens of exactly five ASCII characters: the most text that the memory target allows."""
    tokenizer = load_tokenizer(MODEL)
    words = enumerate(tokenizer.batch_decode([[token_id] for token_id in range(len(tokenizer))]))
    return {token_id: word for token_id, word in words if len(word) == CHARACTERS_PER_TOKEN and word.isascii()}


@functools.cache
def sampled(count: int) -> tuple[list[int], list[float], list[str]]:
    random = np.random.default_rng(0)
    ids = random.choice(list(vocabulary()), count).tolist()
    return ids, (-random.exponential(size=count).astype(np.float32)).tolist(), [vocabulary()[i] for i in ids]


def render(count: int, last: bool = True, **fields: Any) -> bytes:
    spans = [{"version": "default", "start": 0, "end": count}]
    choice = {"index": 0, "finish_reason": "length" if last else None, "stop_reason": None, "weight_versions": spans}
    return msgspec.json.encode({"choices": [choice | fields]})


@functools.cache
def compact_lines(count: int, encoding: str, flush_tokens: int) -> list[bytes]:
    lines = []
    for start in range(0, count, flush_tokens):
        ids, logprobs, words = (values[start : start + flush_tokens] for values in sampled(count))
        packed = {"token_ids": np.array(ids, "<i4").tobytes(), "logprobs": np.array(logprobs, "<f4").tobytes()}
        pairs = list(zip(logprobs, ids, strict=True))
        form = {"packed_logprobs": packed} if encoding == "packed" else {"compact_logprobs": pairs}
        lines.append(render(len(ids), start + flush_tokens >= count, text="".join(words), **form) + b"\n")
    return lines


@functools.cache
def generate_body(count: int, mode: str) -> bytes:
    """The stock generate route's reply. vLLM 0.32.0 sends one top_logprobs entry at both `logprobs` 0 and 1."""
    ids, logprobs, words = sampled(count)
    if mode == "text":
        entries = [{"token": w, "logprob": p, "bytes": list(w.encode())} for w, p in zip(words, logprobs, strict=True)]
    else:
        entries = [{"token_id": i, "logprob": p, "rank": 1} for i, p in zip(ids, logprobs, strict=True)]
    content = [entry | {"top_logprobs": [entry]} for entry in entries]
    text = {"text": "".join(words)} if mode == "text" else {}
    return render(count, token_ids=ids, logprobs={"content": content}, **text)


@functools.cache
def completions_body(count: int, prompt: tuple[int, ...]) -> bytes:
    ids, logprobs, words = sampled(count)
    details = {
        "text_offset": list(range(0, CHARACTERS_PER_TOKEN * count, CHARACTERS_PER_TOKEN)),
        "token_logprobs": logprobs,
        "tokens": words,
        "top_logprobs": [{word: logprob} for word, logprob in zip(words, logprobs, strict=True)],
    }
    return render(count, text="".join(words), token_ids=ids, prompt_token_ids=prompt, logprobs=details)


async def answer(request: web.Request) -> web.StreamResponse:
    kind, route = request.match_info["kind"], request.match_info["route"]
    body = json.loads(await request.read() or "{}")
    match request.method, route:
        case "GET", "v1/models":
            return web.json_response({"data": [{"id": MODEL}]})
        case "GET", "inference/v1/rollout" if kind in ("compact", "uneven"):
            return web.json_response({"protocol": 1, "encodings": ["pairs", "packed"], "features": ["flush", "batch"]})
        case "POST", "inference/v1/rollout":
            return await compact(request, body)
        case "POST", "inference/v1/rollout/batch":
            return await batch(request, body["groups"], is_uneven=kind == "uneven")
        case "POST", "inference/v1/generate" if kind != "completions":
            if not body:
                return web.Response(status=400)
            data = generate_body(body["sampling_params"]["max_tokens"], body.get("output_mode", "tokens"))
        case "POST", "v1/completions":
            data = completions_body(body["max_tokens"], tuple(body["prompt"]))
        case _:
            return web.Response(status=404)
    return web.Response(body=data, content_type="application/json")


def lines_for(body: dict[str, Any]) -> list[bytes]:
    count = body["sampling_params"]["max_tokens"]
    return compact_lines(count, body["encoding"], body.get("flush_tokens", count))


async def compact(request: web.Request, body: dict[str, Any]) -> web.StreamResponse:
    lines = lines_for(body)
    if len(lines) == 1:
        return web.Response(body=lines[0], content_type="application/json")
    return await write_apart(request, lines, 0.1)


async def batch(request: web.Request, groups: list[dict[str, Any]], is_uneven: bool) -> web.StreamResponse:
    """As from our plugin, the lines of one step go out together. Replies of uneven length would share no step."""
    replies = [
        [b'{"request_id":"%b",%b' % (sample["request_id"].encode(), line[1:]) for line in lines_for(group)]
        for group in groups
        for sample in group["samples"]
    ]
    steps = list(zip(*replies, strict=True))
    if is_uneven:
        return await write_apart(request, [line for step in steps for line in step], 0.1 / len(replies))
    return await write_apart(request, [b"".join(step) for step in steps], 0.1)


async def write_apart(request: web.Request, parts: list[bytes], seconds: float) -> web.StreamResponse:
    response = web.StreamResponse(headers={"Content-Type": "application/x-ndjson"})
    await response.prepare(request)
    for part in parts:
        # As from a real engine, each part arrives by itself and wakes the client once.
        await asyncio.sleep(seconds)
        await response.write(part)
    return response


def serve(parent: Connection) -> None:
    async def run() -> None:
        application = web.Application()
        application.router.add_route("*", "/{kind}/{route:.*}", answer)
        runner = web.AppRunner(application, access_log=None)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0, backlog=4096).start()
        parent.send(f"http://127.0.0.1:{runner.addresses[0][1]}")
        # Returns, or raises, when the benchmark ends.
        await asyncio.to_thread(parent.recv)

    asyncio.run(run())
