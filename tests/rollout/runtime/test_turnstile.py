import asyncio

from rollout.runtime.pacing import CALLS_PER_ITERATION, Turnstile


async def test_waiters_pass_in_order_and_a_cancelled_one_holds_up_nobody(iterations):
    turnstile, passed = Turnstile(), []

    async def pass_through(number):
        await turnstile.wait()
        iterations.note("passed")
        passed.append(number)

    waiters = [asyncio.create_task(pass_through(number)) for number in range(100)]
    await asyncio.sleep(0)
    for waiter in waiters[40:80]:
        waiter.cancel()
    await asyncio.wait(waiters)
    assert passed == [*range(40), *range(80, 100)]
    assert max(iterations.events["passed"].values()) == CALLS_PER_ITERATION
