"""Runs blocking calls that nothing may wait for at exit."""

import asyncio
import contextvars
import inspect
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")
USER_THREADS = 64

_user_threads: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, asyncio.Semaphore] = weakref.WeakKeyDictionary()


async def in_daemon_thread(call: Callable[[], T]) -> T:
    """Like `asyncio.to_thread`, whose threads keep a loop and the interpreter from ending."""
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


async def call_user_function(function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    """Sync or async. A sync one never takes the loop, or the threads that tokenize."""
    if inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__):
        return await function(*arguments, **keywords)
    loop = asyncio.get_running_loop()
    if loop not in _user_threads:
        # A semaphore holds on to its loop, so entries do not leave by themselves.
        for closed in [other for other in list(_user_threads) if other.is_closed()]:
            _user_threads.pop(closed, None)
        _user_threads[loop] = asyncio.Semaphore(USER_THREADS)
    async with _user_threads[loop]:
        result = await in_daemon_thread(lambda: function(*arguments, **keywords))
    return await result if inspect.isawaitable(result) else result
