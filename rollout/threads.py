"""Runs blocking calls off the event loop. Short work, long jobs, rewards and tools never wait for each other."""

import asyncio
import contextvars
import inspect
import os
import statistics
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from rollout.runtime.user_tasks import count_towards_deadline, deadline_paused

T = TypeVar("T")
# Holds the id of a process that runs a reward.
WORKER_MARK = "ROLLOUT_REWARD_WORKER"
# A call is taken for hung after this long, or after this many times the usual length of a call if that is longer.
HUNG_SECONDS = 2.0
HUNG_RATIO = 4
# Of one kind, with the hung ones.
MAX_THREADS = 1024

_internal_threads = ThreadPoolExecutor(thread_name_prefix="rollout-work")
# Starting a thread waits for it to get the interpreter lock, which takes long while others compute.
_starter = ThreadPoolExecutor(1, thread_name_prefix="rollout-starter")


async def in_daemon_thread(call: Callable[[], T]) -> T:
    """Runs a job that may be long in a thread of its own, which keeps neither the loop nor Python from exiting."""
    future: Future[T] = Future()
    context = contextvars.copy_context()

    def run() -> None:
        try:
            future.set_result(context.run(call))
        except BaseException as error:
            # A future cannot carry StopIteration, and the others would pass for a real Ctrl-C or cancellation.
            is_plain = isinstance(error, Exception | SystemExit) and not isinstance(error, StopIteration)
            wrapped = RuntimeError(f"the function raised {error!r}")
            wrapped.__cause__ = error
            future.set_exception(error if is_plain else wrapped)

    def start() -> None:
        if future.set_running_or_notify_cancel():
            try:
                threading.Thread(target=run, daemon=True).start()
            except RuntimeError as error:
                future.set_exception(error)

    _starter.submit(start)
    return await asyncio.wrap_future(future)


async def off_loop(function: Callable[..., T], /, *arguments: Any) -> T:
    """Runs short internal work, such as tokenizing, in a small pool. What waits for disk or network must not use it.

    Agents may fill the loop's default pool while they wait for us.
    """
    seconds = 0.0

    def timed() -> T:
        nonlocal seconds
        start = time.monotonic()
        try:
            return function(*arguments)
        finally:
            seconds = time.monotonic() - start

    try:
        with deadline_paused():
            return await asyncio.get_running_loop().run_in_executor(_internal_threads, timed)
    finally:
        count_towards_deadline(seconds)


class _Slots:
    """Lets `limit` calls run at once on one loop, oldest first. Those that seem hung do not count."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._waiting: deque[asyncio.Future[None]] = deque()
        self._started_at: dict[asyncio.Future[None], float] = {}
        self._hung: dict[asyncio.Future[None], float] = {}
        self._latest_lengths = deque([0.0], maxlen=limit)
        self._is_watching = False

    async def run(self, call: Callable[[], T]) -> T:
        turn: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._waiting.append(turn)
        self._serve()
        try:
            if not turn.done():
                with deadline_paused():
                    await turn
            result = await in_daemon_thread(call)
            self._latest_lengths.append(time.monotonic() - (self._started_at.get(turn) or self._hung[turn]))
            return result
        finally:
            if self._started_at.pop(turn, None) or self._hung.pop(turn, None):
                self._serve()

    def _serve(self) -> None:
        while self._waiting and len(self._started_at) < min(self._limit, MAX_THREADS - len(self._hung)):
            if not (turn := self._waiting.popleft()).done():
                self._started_at[turn] = time.monotonic()
                turn.set_result(None)
        if self._waiting and not self._is_watching:
            self._is_watching = True
            asyncio.get_running_loop().call_later(HUNG_SECONDS / 4, self._pass_hung_calls, time.process_time())

    def _pass_hung_calls(self, earlier_cpu_seconds: float) -> None:
        self._is_watching = False
        # Calls that compute are slow because they share the interpreter, and more threads would make that worse.
        if time.process_time() - earlier_cpu_seconds < HUNG_SECONDS / 8:
            too_early = time.monotonic() - max(HUNG_SECONDS, HUNG_RATIO * statistics.median(self._latest_lengths))
            for turn in [turn for turn, start in self._started_at.items() if start < too_early]:
                self._hung[turn] = self._started_at.pop(turn)
        self._serve()


class UserThreads:
    """Calls one kind of the user's functions, sync or async. Sync ones get threads, `limit` at a time on each loop."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._slots: dict[asyncio.AbstractEventLoop, _Slots] = {}

    async def call(self, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        is_async = inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)
        # A reward's worker process is there to give it a main thread.
        if is_async or in_reward_worker():
            result = function(*arguments, **keywords)
        else:
            result = await self._slots_of_loop().run(lambda: function(*arguments, **keywords))
        return await result if inspect.isawaitable(result) else result

    def _slots_of_loop(self) -> _Slots:
        loop = asyncio.get_running_loop()
        if loop not in self._slots:
            for closed in [other for other in list(self._slots) if other.is_closed()]:
                self._slots.pop(closed, None)
            self._slots[loop] = _Slots(self._limit)
        return self._slots[loop]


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
            outcomes: list[Any] = await off_loop(list, (_outcome_of(call) for call, _ in batch))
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
