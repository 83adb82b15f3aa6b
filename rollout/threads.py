"""Runs blocking calls off the event loop, with separate threads for the user's functions and for ours."""

import asyncio
import contextvars
import inspect
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")
# Holds the id of a process that runs a reward.
WORKER_MARK = "ROLLOUT_REWARD_WORKER"

_internal_threads = ThreadPoolExecutor(thread_name_prefix="rollout-work")


async def in_daemon_thread(call: Callable[[], T]) -> T:
    """Runs `call` in a daemon thread. The threads of `asyncio.to_thread` keep a loop and Python from exiting."""
    future: Future[T] = Future()

    def run() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(call())
            except BaseException as error:
                # An asyncio future cannot carry StopIteration, and would never finish.
                stopped = RuntimeError(f"the function raised {error!r}")
                stopped.__cause__ = error
                future.set_exception(stopped if isinstance(error, StopIteration) else error)

    threading.Thread(target=contextvars.copy_context().run, args=[run], daemon=True).start()
    return await asyncio.wrap_future(future)


async def off_loop(function: Callable[..., T], /, *arguments: Any) -> T:
    """Runs short internal work in a thread pool of its own.

    Agents may fill the loop's default pool while they wait for us.
    """
    return await asyncio.get_running_loop().run_in_executor(_internal_threads, function, *arguments)


class UserThreads:
    """Calls one kind of the user's functions, sync or async. Sync ones get threads, up to `limit` on each loop."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._free: dict[asyncio.AbstractEventLoop, asyncio.Semaphore] = {}

    async def call(self, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        is_async = inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)
        # A reward's worker process is there to give it a main thread.
        if is_async or in_reward_worker():
            result = function(*arguments, **keywords)
        else:
            async with self._semaphore():
                result = await in_daemon_thread(lambda: function(*arguments, **keywords))
        return await result if inspect.isawaitable(result) else result

    def _semaphore(self) -> asyncio.Semaphore:
        loop = asyncio.get_running_loop()
        if loop not in self._free:
            for closed in [other for other in list(self._free) if other.is_closed()]:
                self._free.pop(closed, None)
            self._free[loop] = asyncio.Semaphore(self._limit)
        return self._free[loop]


class BatchedCalls:
    """Like `off_loop`, but calls that wait together share a trip to the thread, which costs more than a tiny one."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._waiting: list[tuple[Callable[[], Any], asyncio.Future[Any]]] = []
        self._task: asyncio.Task[None] | None = None

    def run(self, call: Callable[[], T]) -> asyncio.Future[T]:
        result: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        self._waiting.append((call, result))
        if not self._task or self._task.done():
            # Not in its first caller's context, since it serves the others too.
            self._task = asyncio.create_task(self._run_waiting(), context=contextvars.Context())
        return result

    async def _run_waiting(self) -> None:
        while batch := self._waiting[: self._size]:
            del self._waiting[: self._size]
            outcomes = await off_loop(list, (_outcome_of(call) for call, _ in batch))
            for (_, result), (value, error) in zip(batch, outcomes, strict=True):
                if result.cancelled():
                    continue
                if error:
                    result.set_exception(error)
                else:
                    result.set_result(value)


def _outcome_of(call: Callable[[], T]) -> tuple[T | None, BaseException | None]:
    try:
        return call(), None
    # A panic in a tokenizer's native code is no Exception.
    except BaseException as error:
        return None, error


def in_reward_worker() -> bool:
    return os.environ.get(WORKER_MARK) == str(os.getpid())


# Separate, so that slow rewards cannot keep a tool waiting.
_reward_threads, _tool_threads = UserThreads(64), UserThreads(256)


async def call_reward(function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    return await _reward_threads.call(function, *arguments, **keywords)


async def call_tool(function: Callable[..., Any], /, **keywords: Any) -> Any:
    return await _tool_threads.call(function, **keywords)
