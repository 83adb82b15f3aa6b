"""What `split_requests` costs on a real vLLM's stock generate route."""

import argparse
import asyncio
import tempfile
import time
from pathlib import Path

from benchmarks.report import print_machine, print_ratio, spread
from engine_launcher import EngineSpec, launch
from engine_launcher.conformance.models import build_model
from rollout import Client, Fleet, Sampling

REQUESTS, PROMPT_TOKENS, TOKENS = 16, 256, 2048


async def measure(engines: Fleet, split: bool) -> tuple[float, float]:
    """Tokens per second, and the client's CPU in µs per token."""
    async with Client(engines, split_requests=split) as client:
        await client.generate("loads the tokenizer", Sampling(max_tokens=1))
        start, cpu = time.perf_counter(), time.process_time()
        sampling = Sampling(max_tokens=TOKENS, ignore_eos=True)
        await asyncio.gather(*(client.generate([50 + index] * PROMPT_TOKENS, sampling) for index in range(REQUESTS)))
        tokens = REQUESTS * TOKENS
        return tokens / (time.perf_counter() - start), (time.process_time() - cpu) * 1e6 / tokens


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", required=True, help="the interpreter that has vLLM")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        model = build_model(Path(folder), max_position_embeddings=4096)
        with launch(EngineSpec(model=model, kind="vllm", python=options.python, threads=1, plugin=False)) as engines:
            rounds = [[asyncio.run(measure(engines, split)) for split in (False, True)] for _ in range(options.rounds)]
    print_machine()
    for index, name in enumerate(("tokens/s", "client µs/token")):
        whole, split = ([pair[side][index] for pair in rounds] for side in (0, 1))
        print(f"{name}: whole {spread(whole)}, split {spread(split)}")
        print_ratio("  split / whole", split, whole, "none")


if __name__ == "__main__":
    main()
