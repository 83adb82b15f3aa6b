"""Weight updates as the training loop makes them, and an engine whose inside a test can reach."""

import asyncio
import threading
from contextlib import closing, contextmanager

import torch
from aiohttp.test_utils import TestServer as LocalServer

from engine_launcher.embedded.runner import Runner
from engine_launcher.embedded.scheduler import Scheduler
from engine_launcher.embedded.server import Server
from rollout.client.core import core_of
from rollout.model import load_tokenizer
from rollout_weights.checksums import checksums
from trainer_bridge.sync.routes import ask_all
from trainer_bridge.sync.weight_sync import WeightSync


@contextmanager
def engine_in_thread(model, dtype=torch.float32):
    """The real embedded engine, without the seconds that a process takes to start. Gives its URL and its runner."""
    runner = Runner(model, dtype, torch.device("cpu"), 1000)
    scheduler = Scheduler(runner, 8, 10**4)
    threading.Thread(target=scheduler.run_forever, daemon=True).start()
    application = Server(scheduler, load_tokenizer(model), model, 256, 0).application(None)
    loop = asyncio.new_event_loop()
    (thread := threading.Thread(target=loop.run_forever, daemon=True)).start()
    server = LocalServer(application, host="127.0.0.1")
    asyncio.run_coroutine_threadsafe(server.start_server(), loop).result()
    try:
        yield str(server.make_url("")), runner
    finally:
        asyncio.run_coroutine_threadsafe(server.close(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


@contextmanager
def proven(client, trainer, folder, transport, tolerance=None, temperature=1.0):
    with closing(WeightSync(client, trainer, folder, temperature, tolerance, transport)) as weights:
        assert not weights.prove(0).left_out
        yield weights


def held_totals(client):
    """For each engine with one worker, the total of each tensor that it holds."""
    answers = ask_all(client, {replica: {"action": "describe"} for replica in core_of(client).pool.replicas})
    return [{name: int(total, 16) for name, (_, total) in answer["totals"].items()} for (answer,) in answers.values()]


def totals_in_bfloat16(tensors):
    return {name: checksums(tensor.bfloat16()).total for name, tensor in tensors.items()}
