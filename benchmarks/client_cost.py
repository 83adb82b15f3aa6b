"""Client CPU and memory per token, against SkyRL's client and a plain one, on a replay server in another process.

Every client returns ids, logprobs and text, at its default settings and on the standard event loop.
"""

import argparse
import asyncio
import gc
import multiprocessing
import sys
import time
import tracemalloc
import typing
from collections import defaultdict
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from typing import Any

import numpy as np
import typing_extensions

from benchmarks.replay_server import MODEL, sampled, serve
from benchmarks.report import print_machine, print_ratio, spread
from rollout import Client, Sampling
from rollout.model import load_tokenizer

PROMPT = list(range(1000, 1128))
REQUESTS, TOKENS, SHORT = 256, 2048, 32
SHORT_REPEATS = 6
TARGETS = {"packed": "at least 8", "pairs": "at least 4", "stock generate": "at least 3", "stock completions": "none"}

# Takes a number of requests and their length, and returns (ids, logprobs, text) of the first, and all results.
Run = Callable[[int, int], Awaitable[tuple[tuple[Any, Any, str], object]]]


async def ours(stack: AsyncExitStack, url: str, **options: Any) -> Run:
    client = await stack.enter_async_context(Client(url, **options))

    async def run(requests: int, tokens: int) -> Any:
        sampling = Sampling(max_tokens=tokens, seed=1)
        outs = await asyncio.gather(*(client.generate(PROMPT, sampling) for _ in range(requests)))
        assert client.counters.retries == client.counters.local_decodes == 0
        return (outs[0].token_ids, outs[0].logprobs, outs[0].text), outs

    return run


async def skyrl(stack: AsyncExitStack, url: str, tokenizer: Any) -> Run:
    # SkyRL is written for Python 3.12.
    typing.TypedDict = typing_extensions.TypedDict
    from skyrl.backends.skyrl_train.inference_servers.remote_inference_client import RemoteInferenceClient

    client = RemoteInferenceClient(proxy_url=url, server_urls=[url], data_parallel_size=1, tokenizer=tokenizer)
    stack.push_async_callback(client.teardown)

    async def run(requests: int, tokens: int) -> Any:
        sampling = {"max_tokens": tokens, "logprobs": 0}
        out = await client.generate({"prompt_token_ids": [PROMPT] * requests, "sampling_params": sampling})
        return (out["response_ids"][0], out["response_logprobs"][0], out["responses"][0]), out

    return run


async def plain(stack: AsyncExitStack, url: str, tokenizer: Any) -> Run:
    import httpx

    client = await stack.enter_async_context(httpx.AsyncClient(timeout=None, trust_env=False))

    async def one(tokens: int) -> tuple[Any, Any, str]:
        body = {"token_ids": PROMPT, "sampling_params": {"max_tokens": tokens, "logprobs": 1}}
        (choice,) = (await client.post(f"{url}/inference/v1/generate", json=body)).json()["choices"]
        logprobs = [entry["logprob"] for entry in choice["logprobs"]["content"]]
        return choice["token_ids"], logprobs, tokenizer.decode(choice["token_ids"])

    async def run(requests: int, tokens: int) -> Any:
        outs = await asyncio.gather(*(one(tokens) for _ in range(requests)))
        return outs[0], outs

    return run


async def microseconds_per_token(run: Run, requests: int, tokens: int) -> float:
    # Opens the connections, and has the server prepare this length.
    await run(min(requests, REQUESTS), 1), await run(1, tokens)
    gc.collect()
    start = time.process_time()
    (ids, logprobs, text), _ = await run(requests, tokens)
    seconds = time.process_time() - start
    expected = sampled(tokens)
    assert (np.asarray(ids).tolist(), np.asarray(logprobs).tolist(), text) == (*expected[:2], "".join(expected[2]))
    return seconds * 1e6 / (requests * tokens)


async def held_bytes_per_token(run: Run) -> float:
    """Measures the memory that results hold, as what is freed when they are released."""
    tracemalloc.start()
    held = await run(REQUESTS, TOKENS)
    # The loop refers to the last results until it has turned once more.
    await asyncio.sleep(0.01)
    gc.collect()
    with_results = tracemalloc.get_traced_memory()[0]
    del held
    gc.collect()
    freed = with_results - tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    return freed / (REQUESTS * TOKENS)


async def benchmark(url: str, rounds: int) -> None:
    tokenizer = load_tokenizer(MODEL)
    async with AsyncExitStack() as stack:
        clients = {
            "plain": await plain(stack, f"{url}/stock", tokenizer),
            "SkyRL": await skyrl(stack, f"{url}/stock", tokenizer),
            "packed": await ours(stack, f"{url}/compact"),
            "pairs": await ours(stack, f"{url}/compact", encoding="pairs"),
            "stock generate": await ours(stack, f"{url}/stock"),
            "stock completions": await ours(stack, f"{url}/completions"),
        }
        base, short = (REQUESTS, TOKENS), (REQUESTS, SHORT)
        scaled = {"10x the requests": (10 * REQUESTS, TOKENS), "10x the length": (REQUESTS, 10 * TOKENS)}
        # Figures that are compared are measured close together. Short replies take a moment, so they are repeated.
        cases = [("plain", base), ("plain", short), ("SkyRL", base)]
        cases += [(name, shape) for name in TARGETS for shape in (base, *scaled.values())]
        cases += [(name, short) for name in ("SkyRL", *TARGETS)] * SHORT_REPEATS
        costs = defaultdict(list)
        for _ in range(rounds):
            for name, shape in cases:
                costs[name, shape].append(await microseconds_per_token(clients[name], *shape))

        print_machine()
        for name, run in clients.items():
            long_cost, short_cost = spread(costs[name, base]), spread(costs[name, short])
            held = await held_bytes_per_token(run)
            print(f"{name}: {long_cost} µs/token; {short_cost} at {SHORT} tokens; holds {held:.1f} bytes/token")
    for name, target in TARGETS.items():
        print_ratio(f"SkyRL / {name}", costs["SkyRL", base], costs[name, base], target)
        print_ratio(f"  at {SHORT} tokens", costs["SkyRL", short], costs[name, short], "at least 1")
        for label, shape in scaled.items():
            print_ratio(f"  own cost with {label}", costs[name, shape], costs[name, base], "at most 1.25")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", required=True, help="a folder that SkyRL and httpx are installed in")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    sys.path.append(options.peers)
    context = multiprocessing.get_context("spawn")
    here, there = context.Pipe()
    server = context.Process(target=serve, args=[there], daemon=True)
    server.start()
    try:
        asyncio.run(benchmark(here.recv(), options.rounds))
    finally:
        here.send("stop")
        server.join()


if __name__ == "__main__":
    main()
