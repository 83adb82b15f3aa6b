"""The measured process of `chat_turns`. It uses only the first release's API, so that it runs in any checkout.

For each number on its input, every conversation takes that many turns. It prints a turn's CPU seconds, and the tokens.
"""

import asyncio
import json
import sys
import time
from pathlib import Path

import uvloop

import rollout

CONVERSATIONS = 4
SENTENCE = "The tool found 17 files, of which three mention the parser and none has a test. "


async def main(checkout: str, url: str, template: str, sentences: str) -> None:
    assert Path(rollout.__file__).is_relative_to(checkout), f"{checkout} is no checkout of rollout"
    together, turns, tokens = asyncio.Barrier(CONVERSATIONS + 1), 0, 0

    async def agent(session: rollout.Session, task: rollout.Task) -> None:
        nonlocal tokens
        messages = []
        while True:
            await together.wait()
            if not turns:
                return
            for _ in range(turns):
                messages.append({"role": "user", "content": f"{len(messages)}. " + SENTENCE * int(sentences)})
                messages.append(await session.chat(messages))
            (row,) = session.rows
            tokens = len(row.token_ids)
            await together.wait()

    async def run_episodes(client: rollout.Client) -> None:
        sampling = rollout.Sampling(max_tokens=128)
        for (episode,) in await rollout.collect(client, agent, [{}] * CONVERSATIONS, sampling=sampling):
            assert not episode.error, episode.error

    async with rollout.Client(url, chat_template=template or None) as client, asyncio.TaskGroup() as tasks:
        tasks.create_task(run_episodes(client))
        while turns := int(await asyncio.to_thread(sys.stdin.readline) or 0):
            start = time.process_time()
            await together.wait()
            await together.wait()
            print(json.dumps([(time.process_time() - start) / turns / CONVERSATIONS, tokens]), flush=True)
        await together.wait()


if __name__ == "__main__":
    uvloop.run(main(*sys.argv[1:]))
