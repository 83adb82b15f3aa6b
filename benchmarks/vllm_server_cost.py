"""CPU per token in the API server process of a real vLLM, with our plugin and on its stock routes.

The model is a one-layer random Llama with a real tokenizer, so that the server's share can be seen.
"""

import argparse
import asyncio
import re
import tempfile
import time
from collections import defaultdict
from typing import Any

import aiohttp
import psutil
from transformers import AutoModelForCausalLM, LlamaConfig

from benchmarks.replay_server import MODEL
from benchmarks.report import print_machine, print_ratio, spread
from engine_launcher import EngineSpec, launch
from engine_launcher.processes.server import free_port
from rollout.model import load_tokenizer

PROMPT = list(range(1000, 1032))
FLUSH_TOKENS = 512
BASELINE = "stock, logprobs 1"
GENERATE, COMPACT = "/inference/v1/generate", "/inference/v1/rollout"


def cases(tokens: int) -> dict[str, tuple[str, dict[str, Any]]]:
    sampling = {"max_tokens": tokens, "ignore_eos": True}
    # As the client does by default.
    plugin = {"output_mode": "text", "flush_tokens": FLUSH_TOKENS if tokens > FLUSH_TOKENS else None}

    def body(logprobs: int, extra: dict[str, Any] | None = None, **fields: Any) -> dict[str, Any]:
        return {"token_ids": PROMPT, "sampling_params": {**sampling, "logprobs": logprobs, **(extra or {})}, **fields}

    return {
        BASELINE: (GENERATE, body(1)),
        "stock, logprobs 0": (GENERATE, body(0)),
        "stock, logprobs 0, text": (GENERATE, body(0, output_mode="text")),
        "completions, text": (
            "/v1/completions",
            {"prompt": PROMPT, "logprobs": 0, "return_token_ids": True, **sampling},
        ),
        "stock, logprobs 0, detokenize off": (GENERATE, body(0, {"detokenize": False})),
        "plugin, pairs, text": (COMPACT, body(0, **plugin)),
        "plugin, packed, text": (COMPACT, body(0, encoding="packed", **plugin)),
        "plugin, packed, text, stop string": (COMPACT, body(0, {"stop": ["</never>"]}, encoding="packed", **plugin)),
    }


async def benchmark(url: str, server: psutil.Process, options: argparse.Namespace) -> None:
    async def post(route: str, body: dict[str, Any]) -> int:
        async with http.post(url + route, json=body, raise_for_status=True) as response:
            reply = await response.read()
        assert b'"finish_reason":"length"' in reply
        return len(reply)

    costs, rates, sizes = defaultdict(list), defaultdict(list), {}
    tokens = options.requests * options.tokens
    async with aiohttp.ClientSession() as http:
        for case in cases(16).values():
            await post(*case)
        for _ in range(options.rounds):
            for name, case in cases(options.tokens).items():
                if name != BASELINE and not re.search(options.only, name):
                    continue
                cpu, start = sum(server.cpu_times()[:2]), time.perf_counter()
                sizes[name] = sum(await asyncio.gather(*(post(*case) for _ in range(options.requests)))) / tokens
                rates[name].append(tokens / (time.perf_counter() - start))
                costs[name].append((sum(server.cpu_times()[:2]) - cpu) * 1e6 / tokens)

    print_machine()
    for name in costs:
        print(
            f"{name}: {spread(costs[name], 0)} µs/token, {sizes[name]:.0f} bytes/token, "
            f"{spread(rates[name], 0)} tokens/s"
        )
    for name in list(costs)[1:]:
        print_ratio(
            f"{name} / {BASELINE}", costs[name], costs[BASELINE], "at most 0.55" if "plugin" in name else "none"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", required=True, help="the interpreter that has vLLM")
    parser.add_argument("--requests", type=int, default=16)
    parser.add_argument("--tokens", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--only", default="", help="a pattern for the rows to run beside the baseline")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        tokenizer = load_tokenizer(MODEL)
        tokenizer.save_pretrained(folder)
        shape = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2, "num_hidden_layers": 1}
        AutoModelForCausalLM.from_config(LlamaConfig(vocab_size=len(tokenizer), **shape)).save_pretrained(folder)
        port = free_port()
        with launch(EngineSpec(model=folder, kind="vllm", python=options.python, threads=1), port=port) as engines:
            (server,) = (
                process
                for process in psutil.Process().children(recursive=True)
                if any(link.laddr.port == port and not link.raddr for link in process.net_connections())
            )
            asyncio.run(benchmark(engines.endpoints()[0].url, server, options))


if __name__ == "__main__":
    main()
