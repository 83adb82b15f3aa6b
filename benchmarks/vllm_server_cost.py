"""CPU per token in the official vLLM's API server, its engine core and the client, at a GPU's pace.

Two servers run, one stock and one with our plugin. Their worker makes up tokens on a timer, and all else is vLLM's.
"""

import argparse
import asyncio
import os
import re
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import AsyncExitStack, contextmanager
from typing import Any, NamedTuple

import aiohttp
import numpy as np
import psutil

from benchmarks.replay_server import MODEL
from benchmarks.report import print_machine, print_ratio, spread
from engine_launcher import EngineSpec, launch, ray_cluster
from engine_launcher.processes.server import free_port
from rollout import Client, Sampling
from rollout.model import load_tokenizer

GROUPS, GROUP_SIZE, PROMPT_TOKENS, TOKENS = 32, 8, 128, 512
PROMPTS = [[1000 + group + i for i in range(PROMPT_TOKENS)] for group in range(GROUPS) for _ in range(GROUP_SIZE)]
PLAIN = "plain client"
SERVER, CORE, CLIENT, BOTH, RATE = "API server", "engine core", "client", "server and client", "tokens/s"
PLUGIN_TARGETS = {SERVER: "at most 0.5", CORE: "at most 1.1"}
TARGETS = {
    8: {
        "stock, default": {BOTH: "at most 0.85", RATE: "at least 1"},
        "plugin": PLUGIN_TARGETS,
        "plugin, stop string": PLUGIN_TARGETS,
    },
    2: {"plugin": {RATE: "at least 1.5"}},
}

# Takes a prompt and a length, and returns ids and logprobs.
Generate = Callable[[list[int], int], Awaitable[tuple[Sequence[int], Sequence[float] | None]]]


class Server(NamedTuple):
    url: str
    api: psutil.Process
    core: psutil.Process


@contextmanager
def paced_vllm(python: str, plugin: bool) -> Iterator[Server]:
    port = free_port()
    # As on a GPU: the launcher's flags for a CPU turn these off.
    args = ("--max-num-seqs", str(len(PROMPTS)), "--enable-chunked-prefill", "--max-num-batched-tokens", "16384")
    spec = EngineSpec(model=MODEL, kind="vllm", python=python, gpus=0, threads=1, plugin=plugin, args=args)
    with launch(spec, port=port) as engines:
        (api,) = (
            process
            for process in psutil.Process().children(recursive=True)
            if any(link.laddr.port == port and not link.raddr for link in process.net_connections())
        )
        (core,) = (child for child in api.children() if "EngineCore" in " ".join(child.cmdline()))
        yield Server(engines.endpoints()[0].url, api, core)


def plain(http: aiohttp.ClientSession, url: str, logprobs: int | None) -> Generate:
    tokenizer = load_tokenizer(MODEL)

    async def generate(prompt: list[int], tokens: int) -> Any:
        sampling = {"max_tokens": tokens, "ignore_eos": True, "logprobs": logprobs, "detokenize": bool(logprobs)}
        body = {"token_ids": prompt, "sampling_params": sampling}
        async with http.post(f"{url}/inference/v1/generate", json=body, raise_for_status=True) as response:
            (choice,) = (await response.json())["choices"]
        assert tokenizer.decode(choice["token_ids"])
        return choice["token_ids"], logprobs and [entry["logprob"] for entry in choice["logprobs"]["content"]]

    return generate


async def ours(stack: AsyncExitStack, url: str, stop: tuple[str, ...] = (), **options: Any) -> Generate:
    client = await stack.enter_async_context(Client(url, **options))

    async def generate(prompt: list[int], tokens: int) -> Any:
        out = await client.generate(prompt, Sampling(max_tokens=tokens, ignore_eos=True, stop=stop))
        assert out.text and not client.counters.retries
        return out.token_ids, out.logprobs

    return generate


async def measure(server: Server, generate: Generate, tokens: int) -> dict[str, float]:
    def cpu_seconds() -> np.ndarray:
        return np.array([sum(server.api.cpu_times()[:2]), sum(server.core.cpu_times()[:2]), time.process_time()])

    before, start = cpu_seconds(), time.perf_counter()
    outs = await asyncio.gather(*(generate(prompt, tokens) for prompt in PROMPTS))
    seconds, total = time.perf_counter() - start, len(PROMPTS) * tokens
    api, core, client = (cpu_seconds() - before) * 1e6 / total
    for ids, logprobs in outs:
        # The worker's rule.
        assert len(ids) == tokens and (logprobs is None or np.array_equal(logprobs, -1 - np.asarray(ids) / 2**16))
    return {SERVER: api, CORE: core, CLIENT: client, BOTH: api + client, RATE: total / seconds}


async def benchmark(stock: Server, plugin: Server, step: int, options: argparse.Namespace) -> None:
    async with AsyncExitStack() as stack:
        connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=60)
        http = await stack.enter_async_context(aiohttp.ClientSession(connector=connector))
        cases = {
            PLAIN: (stock, plain(http, stock.url, 1)),
            "no logprobs": (stock, plain(http, stock.url, None)),
            "stock, default": (stock, await ours(stack, stock.url)),
            "stock, text=engine": (stock, await ours(stack, stock.url, text="engine")),
            "stock, completions": (stock, await ours(stack, stock.url, engine="vllm-completions")),
            "plugin": (plugin, await ours(stack, plugin.url)),
            "plugin, stop string": (plugin, await ours(stack, plugin.url, stop=("</never>",))),
            "plugin, flushed every 128": (plugin, await ours(stack, plugin.url, flush_tokens=128)),
        }
        cases = {name: case for name, case in cases.items() if name == PLAIN or re.search(options.only, name)}
        figures: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
        for case in cases.values():
            await measure(*case, 16)
        for _ in range(options.rounds):
            for name, case in cases.items():
                for figure, value in (await measure(*case, TOKENS)).items():
                    figures[name][figure].append(value)

    print(f"\n{step} ms a step. CPU is in µs per token.")
    for name, row in figures.items():
        print(f"{name}: " + "; ".join(f"{figure} {spread(values, 1)}" for figure, values in row.items()))
    for name in list(figures)[1:]:
        print(f"{name} / {PLAIN}")
        for figure in (SERVER, CORE, BOTH, RATE):
            target = TARGETS.get(step, {}).get(name, {}).get(figure, "none")
            print_ratio(f"  {figure}", figures[name][figure], figures[PLAIN][figure], target)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", required=True, help="the interpreter that tests/environments/vllm-paced.sh built")
    parser.add_argument("--steps", type=int, nargs="+", default=list(TARGETS), help="milliseconds that a step takes")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", default="", help="a pattern for the rows to run beside the plain client")
    options = parser.parse_args()
    print_machine()
    with ray_cluster():
        for step in options.steps:
            os.environ["PACED_STEP_SECONDS"] = str(step / 1000)
            with paced_vllm(options.python, False) as stock, paced_vllm(options.python, True) as plugin:
                asyncio.run(benchmark(stock, plugin, step, options))


if __name__ == "__main__":
    main()
