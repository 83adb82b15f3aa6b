"""Samples several replies to each prompt, scores them with your own reward, and prints the best.

python scripts/reward_loop.py [--url http://127.0.0.1:8000]
"""

import argparse
import asyncio

from engine_launcher import EngineSpec, launch
from rollout import Client, Completion, Fleet, Sampling, Stream, Task, single_turn

TASKS = [{"prompt": f"Describe {word} in one sentence.", "word": word} for word in ("rain", "tea", "chess", "Mars")]


async def reward(task: Task, completion: Completion) -> dict[str, float]:
    return {"on_topic": task["word"].lower() in completion.text.lower(), "brevity": -len(completion.token_ids) / 100}


async def print_best(engines: Fleet | str, model: str) -> None:
    async with (
        Client(engines, model=model) as client,
        Stream(
            client, single_turn(reward), TASKS, group_size=4, groups_per_step=2, sampling=Sampling(max_tokens=48)
        ) as stream,
    ):
        async for groups in stream:
            for group in groups:
                # A failed episode has no reward, only an error.
                scored = [(episode.reward, episode.rows[0].text) for episode in group if episode.reward is not None]
                print(f"{group[0].task['word']}, best of {len(scored)}:", max(scored, default=group[0].error))
            # To learn here: trainer_bridge.collate(groups), your own step, then client.load_weights(...).


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--url", help="a running engine; without it, one is launched")
    options = parser.parse_args()
    if options.url:
        asyncio.run(print_best(options.url, options.model))
    else:
        with launch(EngineSpec(model=options.model)) as engines:
            asyncio.run(print_best(engines, options.model))


if __name__ == "__main__":
    main()
