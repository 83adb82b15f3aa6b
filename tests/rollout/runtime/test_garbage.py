import asyncio
import gc
import sys
import types
import weakref

from rollout import Client, collect
from rollout.runtime import garbage
from tests.support.fake_engine import until


class Cycle:
    def __init__(self):
        self.itself = self


async def test_with_many_episodes_only_growth_starts_a_full_collection(fake, monkeypatch):
    counts = types.SimpleNamespace(blocks=100, maxsize=sys.maxsize, getallocatedblocks=lambda: counts.blocks)
    monkeypatch.setattr(garbage, "sys", counts)
    monkeypatch.setattr(garbage, "MANY_TASKS", 8)
    monkeypatch.setattr(garbage, "CHECK_SECONDS", 0.001)
    thresholds = gc.get_threshold()
    async with Client(fake.url) as client:
        await collect(client, lambda *_: asyncio.sleep(0), [{}], group_size=3)
        assert gc.get_threshold() == thresholds
        await collect(client, lambda *_: asyncio.sleep(0.05), [{}], group_size=8)
        assert gc.get_threshold()[:2] == thresholds[:2] and gc.get_threshold()[2] > 10**9
        old = weakref.ref(cycle := Cycle())
        gc.collect(1)
        del cycle
        counts.blocks = 200
        await asyncio.sleep(0.05)
        assert old()
        counts.blocks = 201
        await until(lambda: not old())
    assert gc.get_threshold() == thresholds
