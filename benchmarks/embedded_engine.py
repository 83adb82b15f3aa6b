"""Tokens per second of the embedded engine, over HTTP, against one batched `model.generate` call."""

import argparse
import json
import time
import urllib.request

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.report import print_machine, print_ratio, spread
from engine_launcher import EngineSpec, launch
from rollout import BlockingClient, Sampling, read_tasks, single_turn

PROMPTS, SAMPLES, TOKENS = 8, 8, 64


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gsm8k", help="GSM8K's test.jsonl")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    tasks = read_tasks(options.gsm8k)[:PROMPTS]
    tokenizer = AutoTokenizer.from_pretrained(options.model, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    chats = [[{"role": "user", "content": task["question"]}] for task in tasks]

    def peer(tokens: int) -> int:
        inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
        settings = {"do_sample": True, "top_k": 0, "max_new_tokens": tokens, "min_new_tokens": tokens}
        output = model.generate(**inputs, num_return_sequences=SAMPLES, **settings)
        return int(output[:, inputs["input_ids"].shape[1] :].numel())

    def ours(tokens: int) -> int:
        sampling = Sampling(max_tokens=tokens, ignore_eos=True)
        groups = client.collect(single_turn(None), tasks, group_size=SAMPLES, sampling=sampling)
        return sum(episode.rows[0].sampled_tokens for group in groups for episode in group)

    rates: dict[str, list[float]] = {"model.generate": [], "embedded engine": []}
    spec = EngineSpec(model=options.model, kind="embedded", gpus=0, threads=torch.get_num_threads())
    with launch(spec) as engines, BlockingClient(engines, model=options.model) as client:
        peer(2), ours(2)
        for _ in range(options.rounds):
            # No prompt may be left in the engine's cache from an earlier round.
            post(engines.endpoints()[0].url + "/reset_prefix_cache")
            for name, run in zip(rates, (peer, ours), strict=True):
                start = time.perf_counter()
                tokens = run(TOKENS)
                rates[name].append(tokens / (time.perf_counter() - start))
                assert tokens == PROMPTS * SAMPLES * TOKENS

    print_machine()
    for name, values in rates.items():
        print(f"{name}: {spread(values, 0)} tokens/s")
    print_ratio("embedded / model.generate", rates["embedded engine"], rates["model.generate"], "at least 1.4")


def post(url: str) -> None:
    with urllib.request.urlopen(url, data=b"") as response:
        assert json.load(response)["success"]


if __name__ == "__main__":
    main()
