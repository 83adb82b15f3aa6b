import asyncio
import random
from collections import Counter

import pytest

from rollout.client.affinity import Affinity
from rollout.client.slots import STRAGGLER, SlotQueue
from rollout.runtime.pacing import CALLS_PER_ITERATION


class Stub:
    is_serving = True


def queue_of(count, slots, max_requests=10**9):
    replicas = [Stub() for _ in range(count)]
    return replicas, SlotQueue(replicas, slots, max_requests)


async def settle():
    for _ in range(20):
        await asyncio.sleep(0)


async def test_requests_are_shared_by_speed():
    (fast, slow, straggler), queue = queue_of(3, 100)
    queue.set_slowness(slow, 3)
    queue.set_slowness(straggler, STRAGGLER)
    assert Counter(queue.acquire_now(Affinity()) for _ in range(80)) == {fast: 60, slow: 20}


async def test_a_straggler_serves_when_no_other_is_left():
    (fast, straggler), queue = queue_of(2, 1)
    queue.set_slowness(straggler, STRAGGLER)
    assert queue.acquire_now(Affinity()) is fast
    waiting = asyncio.create_task(queue.acquire(Affinity(), []))
    await settle()
    assert not waiting.done() and queue.avoids(straggler)
    queue.discard(fast)
    assert await waiting is straggler and not queue.avoids(straggler)


async def test_a_long_queue_is_served_in_order_over_many_turns():
    _, queue = queue_of(16, 64)
    queue.set_open(False)
    waiting = [asyncio.create_task(queue.acquire(Affinity(), [])) for _ in range(1024)]
    await asyncio.sleep(0)
    queue.set_open(True)
    done = 0
    while done < len(waiting):
        await asyncio.sleep(0)
        before, done = done, sum(task.done() for task in waiting)
        assert done - before <= 2 * CALLS_PER_ITERATION and all(task.done() for task in waiting[:done])


@pytest.mark.parametrize("seed", range(20))
async def test_no_limit_is_passed_and_no_waiter_is_left_beside_a_free_slot(seed):
    draw = random.Random(seed)
    slots, max_requests = draw.randint(1, 4), draw.choice([3, 100])
    replicas, queue = queue_of(4, slots, max_requests)
    affinities, waiting, held = [Affinity() for _ in range(6)], {}, []
    for _ in range(300):
        replica, action = draw.choice(replicas), draw.random()
        if action < 0.4:
            failed = draw.choices(replicas, k=draw.choice([0, 0, 0, 1, 5]))
            waiting[asyncio.create_task(queue.acquire(draw.choice(affinities), failed))] = failed
        elif action < 0.75 and held:
            queue.release(held.pop(draw.randrange(len(held))))
        elif action < 0.8 and waiting:
            draw.choice(list(waiting)).cancel()
        elif action < 0.87:
            replica.is_serving = draw.random() < 0.6
            (queue.add if replica.is_serving else queue.discard)(replica)
        elif action < 0.94 and replica.is_serving:
            queue.set_slowness(replica, draw.choice([1, 3, STRAGGLER]))
        else:
            queue.set_open(draw.random() < 0.7)
        await settle()
        for task in [task for task in waiting if task.done()]:
            del waiting[task]
            if not task.cancelled():
                held.append(task.result())
                assert queue.is_open and held[-1].is_serving and not queue.avoids(held[-1])
        assert len(held) <= max_requests and max(map(held.count, replicas)) <= slots
        free = [one for one in queue.serving if held.count(one) < slots and not queue.avoids(one)]
        if waiting and not any(waiting.values()):
            assert not (free and queue.is_open and len(held) < max_requests)
    queue.set_open(True)
    replicas[0].is_serving = True
    queue.add(replicas[0])
    for replica in held:
        queue.release(replica)
    for granted in asyncio.as_completed(waiting, timeout=60):
        queue.release(await granted)
