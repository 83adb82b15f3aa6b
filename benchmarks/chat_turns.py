"""The client's CPU for one chat turn, early and late in a conversation, against tokenizing the history again."""

import argparse
import asyncio
import tempfile
import time
from collections import defaultdict

from uvloop import new_event_loop

from benchmarks.replay_server import MODEL
from benchmarks.report import print_machine, print_ratio, spread
from rollout import Client, Sampling, Session, Task, collect
from rollout.model import load_tokenizer
from tests.support.simulated_run import cluster_process

TURNS = (5, 50)
CONVERSATIONS = 32
MESSAGE = "The tool found 17 files, of which three mention the parser and none has a test. " * 8
SAMPLING = Sampling(max_tokens=128)


async def measure(client: Client) -> dict[tuple[str, int], float]:
    """Measures CPU seconds per turn. The conversations run in lockstep, so that CPU time belongs to one turn."""
    together, marks, seconds = asyncio.Barrier(CONVERSATIONS), defaultdict(list), {}
    histories: dict[int, list[dict[str, str]]] = {}

    async def agent(session: Session, task: Task) -> None:
        messages = [{"role": "user", "content": MESSAGE}]
        for turn in range(1, max(TURNS) + 1):
            await together.wait()
            marks[turn].append(time.process_time())
            message = await session.chat(messages)
            marks[turn].append(time.process_time())
            # The simulated engine sends no text.
            histories[turn] = [{**earlier, "content": earlier["content"] or MESSAGE} for earlier in messages]
            messages += [message, {"role": "user", "content": MESSAGE}]

    (group,) = await collect(client, agent, [{}], group_size=CONVERSATIONS, sampling=SAMPLING)
    assert all(len(episode.rows) == 1 and not episode.error for episode in group)
    for turn in TURNS:
        seconds["session.chat", turn] = (max(marks[turn]) - min(marks[turn])) / CONVERSATIONS
        start = time.process_time()
        for _ in range(CONVERSATIONS):
            await client.encode(histories[turn])
        seconds["tokenizing the history alone", turn] = (time.process_time() - start) / CONVERSATIONS
    return seconds


async def run(fleet: object, rounds: int) -> list[dict[tuple[str, int], float]]:
    async with Client(fleet, model=MODEL) as client:
        return [await measure(client) for _ in range(rounds)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        load_tokenizer(MODEL).save_pretrained(folder)
        with cluster_process(folder, 1, 64, 0) as fleet, asyncio.Runner(loop_factory=new_event_loop) as runner:
            rounds = runner.run(run(fleet, options.rounds))
    print_machine()
    costs = {key: [1000 * one[key] for one in rounds] for key in rounds[0]}
    for (name, turn), values in costs.items():
        print(f"{name}, turn {turn}: {spread(values)} ms")
    print_ratio("turn 50 / turn 5", costs["session.chat", 50], costs["session.chat", 5], "none")


if __name__ == "__main__":
    main()
