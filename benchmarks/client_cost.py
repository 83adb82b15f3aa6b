"""Client CPU and memory per token, against SkyRL's client and a plain one, on a replay server in another process.

Every client returns ids, logprobs and text, at its default settings and on the standard event loop.
"""

import argparse
import asyncio
import gc
import itertools
import multiprocessing
import re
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

REQUESTS, GROUP_SIZE, TOKENS, SHORT = 256, 8, 2048, 32
PROMPTS = [[1000 + index // GROUP_SIZE + position for position in range(128)] for index in range(10 * REQUESTS)]
SHORT_REPEATS = 6
# For long replies and for short ones.
TARGETS = {
    "packed": ("at least 15", "at least 3"),
    "packed, no two lines together": ("none", "none"),
    "pairs": ("at least 4", "at least 1"),
    "stock generate, default": ("none", "none"),
    "stock generate, text=engine": ("at least 3", "at least 1"),
    "stock completions": ("none", "at least 1"),
}

# Takes a number of requests and their length, and returns (ids, logprobs, text) of the first, and all results.
Run = Callable[[int, int], Awaitable[tuple[tuple[Any, Any, str], object]]]


async def ours(stack: AsyncExitStack, url: str, **options: Any) -> Run:
    client = await stack.enter_async_context(Client(url, **options))

    async def run(requests: int, tokens: int) -> Any:
        samplings = [Sampling(max_tokens=tokens, seed=seed) for seed in range(GROUP_SIZE)]
        outs = await asyncio.gather(*map(client.generate, PROMPTS[:requests], itertools.cycle(samplings)))
        assert client.counters.retries == 0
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
        out = await client.generate({"prompt_token_ids": PROMPTS[:requests], "sampling_params": sampling})
        return (out["response_ids"][0], out["response_logprobs"][0], out["responses"][0]), out

    return run


async def plain(stack: AsyncExitStack, url: str, tokenizer: Any) -> Run:
    import httpx

    client = await stack.enter_async_context(httpx.AsyncClient(timeout=None, trust_env=False))

    async def one(prompt: list[int], tokens: int) -> tuple[Any, Any, str]:
        body = {"token_ids": prompt, "sampling_params": {"max_tokens": tokens, "logprobs": 1}}
        (choice,) = (await client.post(f"{url}/inference/v1/generate", json=body)).json()["choices"]
        logprobs = [entry["logprob"] for entry in choice["logprobs"]["content"]]
        return choice["token_ids"], logprobs, tokenizer.decode(choice["token_ids"])

    async def run(requests: int, tokens: int) -> Any:
        outs = await asyncio.gather(*(one(prompt, tokens) for prompt in PROMPTS[:requests]))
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


async def benchmark(url: str, rounds: int, only: str) -> None:
    names = [name for name in TARGETS if re.search(only, name)]
    tokenizer = load_tokenizer(MODEL)
    async with AsyncExitStack() as stack:
        clients = {
            "plain": await plain(stack, f"{url}/stock", tokenizer),
            "SkyRL": await skyrl(stack, f"{url}/stock", tokenizer),
            "packed": await ours(stack, f"{url}/compact"),
            "packed, no two lines together": await ours(stack, f"{url}/uneven"),
            "pairs": await ours(stack, f"{url}/compact", encoding="pairs"),
            "stock generate, default": await ours(stack, f"{url}/stock"),
            "stock generate, text=engine": await ours(stack, f"{url}/stock", text="engine"),
            "stock completions": await ours(stack, f"{url}/completions"),
        }
        base, short = (REQUESTS, TOKENS), (REQUESTS, SHORT)
        scaled = {"10x the requests": (10 * REQUESTS, TOKENS), "10x the length": (REQUESTS, 10 * TOKENS)}
        # Figures that are compared are measured close together. Short replies take a moment, so they are repeated.
        cases = [("plain", base), ("plain", short), ("SkyRL", base)]
        cases += [(name, shape) for name in names for shape in (base, *scaled.values())]
        cases += [(name, short) for name in ("SkyRL", *names)] * SHORT_REPEATS
        costs = defaultdict(list)
        for _ in range(rounds):
            for name, shape in cases:
                costs[name, shape].append(await microseconds_per_token(clients[name], *shape))

        print_machine()
        for name in ("plain", "SkyRL", *names):
            long_cost, short_cost = spread(costs[name, base]), spread(costs[name, short])
            held = await held_bytes_per_token(clients[name])
            print(f"{name}: {long_cost} µs/token; {short_cost} at {SHORT} tokens; holds {held:.1f} bytes/token")
    for name in names:
        target, short_target = TARGETS[name]
        print_ratio(f"SkyRL / {name}", costs["SkyRL", base], costs[name, base], target)
        print_ratio(f"  at {SHORT} tokens", costs["SkyRL", short], costs[name, short], short_target)
        for label, shape in scaled.items():
            print_ratio(f"  own cost with {label}", costs[name, shape], costs[name, base], "at most 1.25")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", required=True, help="a folder that SkyRL and httpx are installed in")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", default="", help="a pattern for the rows to run beside the peers")
    options = parser.parse_args()
    sys.path.append(options.peers)
    context = multiprocessing.get_context("spawn")
    here, there = context.Pipe()
    server = context.Process(target=serve, args=[there], daemon=True)
    server.start()
    try:
        asyncio.run(benchmark(here.recv(), options.rounds, options.only))
    finally:
        here.send("stop")
        server.join()


if __name__ == "__main__":
    main()
