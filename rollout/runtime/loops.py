"""Runs and ends an event loop of our own, whatever the user's code on it does."""

import asyncio
import contextlib
from typing import Any

from rollout.runtime.user_tasks import CLEANUP_SECONDS

# User code that holds a loop this long during a stop is taken to hold it for good.
BLOCKED_SECONDS = 20.0


def run_until_done(future: asyncio.Future[Any]) -> None:
    """Like `run_until_complete`, but nothing else ends it: no SystemExit in a callback, and no `loop.stop()`."""
    loop = future.get_loop()
    future.add_done_callback(lambda _: loop.stop())
    while not future.done():
        with contextlib.suppress(SystemExit, KeyboardInterrupt):
            loop.run_forever()


async def end_other_tasks() -> None:
    """Cancels the running loop's other tasks and closes its async generators, in a bounded time."""
    if others := asyncio.all_tasks() - {asyncio.current_task()}:
        for task in others:
            task.cancel()
        await asyncio.wait([asyncio.gather(*others, return_exceptions=True)], timeout=CLEANUP_SECONDS)
    await asyncio.wait([asyncio.create_task(asyncio.get_running_loop().shutdown_asyncgens())], timeout=CLEANUP_SECONDS)
