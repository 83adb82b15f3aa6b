"""The client's CPU for one chat turn as a conversation grows, against that of another checkout in the same run."""

import argparse
import asyncio
import json
import multiprocessing
import os
import subprocess
import sys
from collections import defaultdict
from contextlib import ExitStack
from multiprocessing.connection import Connection
from pathlib import Path

import msgspec
from aiohttp import web

from benchmarks.replay_server import MODEL, compact_lines
from benchmarks.report import print_machine, print_ratio, spread

ROOT = Path(__file__).parents[1]
LENGTHS = (1_000, 16_000, 100_000)
TURNS_PER_ROUND = 4


class Body(msgspec.Struct):
    sampling_params: dict


async def answer(request: web.Request) -> web.Response:
    """An engine that takes no batches, so that each turn has a POST of its own in any checkout."""
    match request.method, request.path:
        case "GET", "/v1/models":
            return web.json_response({"data": [{"id": MODEL, "max_model_len": 2**18}]})
        case "GET", "/inference/v1/rollout":
            return web.json_response({"protocol": 1, "encodings": ["packed"]})
        case "POST", "/inference/v1/rollout":
            count = msgspec.json.decode(await request.read(), type=Body).sampling_params["max_tokens"]
            return web.Response(body=compact_lines(count, "packed", count)[0], content_type="application/json")
    return web.Response(status=404)


def serve(parent: Connection) -> None:
    async def run() -> None:
        application = web.Application(client_max_size=2**26)
        application.router.add_route("*", "/{route:.*}", answer)
        runner = web.AppRunner(application, access_log=None)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        parent.send(f"http://127.0.0.1:{runner.addresses[0][1]}")
        await asyncio.Event().wait()

    asyncio.run(run())


class Chats:
    """A process with one checkout's client, whose conversations take turns when they are asked to."""

    def __init__(self, stack: ExitStack, checkout: Path, arguments: list[str]) -> None:
        command = [sys.executable, str(ROOT / "benchmarks" / "chat_turns_client.py"), str(checkout), *arguments]
        environment = os.environ | {"PYTHONPATH": str(checkout)}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._process = stack.enter_context(subprocess.Popen(command, env=environment, text=True, **pipes))
        self.tokens, self.costs = 0, []
        # The first turn loads the tokenizer.
        self.take_turns(1)
        self.costs.clear()

    def take_turns(self, turns: int) -> float:
        """The mean milliseconds of CPU for one of them."""
        print(turns, file=self._process.stdin, flush=True)
        seconds, self.tokens = json.loads(self._process.stdout.readline())
        self.costs += [1000 * seconds] * turns
        return 1000 * seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--compare", type=Path, metavar="CHECKOUT", help="such as a git worktree of 5daf1d8")
    parser.add_argument("--chat-template", default="", help="a Jinja file, in place of SmolLM2's")
    parser.add_argument("--sentences", type=int, default=8, help="in each message, of about 20 tokens each")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    ours, theirs = multiprocessing.Pipe()
    multiprocessing.Process(target=serve, args=[theirs], daemon=True).start()
    arguments = [ours.recv(), options.chat_template, str(options.sentences)]
    costs: dict[tuple[str, int], list[float]] = defaultdict(list)
    with ExitStack() as stack:
        checkouts = {"this": ROOT} | ({"other": options.compare.resolve()} if options.compare else {})
        clients = {name: Chats(stack, checkout, arguments) for name, checkout in checkouts.items()}
        # They alternate throughout, because the machine's speed drifts.
        for length in LENGTHS:
            while clients["this"].tokens < length:
                for client in clients.values():
                    client.take_turns(TURNS_PER_ROUND)
            for _ in range(options.rounds):
                for name, client in clients.items():
                    costs[name, length].append(client.take_turns(TURNS_PER_ROUND))
        assert len({client.tokens for client in clients.values()}) == 1, "the checkouts made different prompts"
    print_machine()
    for name, client in clients.items():
        for length in LENGTHS:
            print(f"{name} checkout, from {length:,} tokens on: {spread(costs[name, length])} ms")
        print(f"{name} checkout, mean of all {len(client.costs)} turns: {sum(client.costs) / len(client.costs):.2f} ms")
    shortest, longest = LENGTHS[0], LENGTHS[-1]
    print_ratio(f"{longest:,} / {shortest:,} tokens", costs["this", longest], costs["this", shortest], "none")
    if options.compare:
        print_ratio(f"this / other at {longest:,}", costs["this", longest], costs["other", longest], "0.333 of 5daf1d8")


if __name__ == "__main__":
    main()
