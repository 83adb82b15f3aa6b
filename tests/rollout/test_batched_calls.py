import asyncio
import functools
import threading

from rollout.threads import BatchedCalls


async def test_batched_calls_keep_their_own_results_errors_and_cancellations():
    def invert(number):
        assert threading.current_thread() is not threading.main_thread()
        return 1 / number

    calls = BatchedCalls(4)
    for _ in range(2):
        results = [calls.run(functools.partial(invert, number)) for number in range(10)]
        results[1].cancel()
        failed, cancelled, *rest = await asyncio.gather(*results, return_exceptions=True)
        assert isinstance(failed, ZeroDivisionError) and isinstance(cancelled, asyncio.CancelledError)
        assert rest == [1 / number for number in range(2, 10)]
