"""Ends a command in bounded time, whatever the user's code is doing."""

import atexit
import contextlib
import os
import queue
import signal
import sys
import threading
from collections.abc import Callable, Coroutine
from typing import Any, NoReturn

import uvloop

from rollout.runtime.loops import BLOCKED_SECONDS, end_other_tasks, run_until_done
from rollout.runtime.signals import handled_by
from rollout_cli.display import console

INTERRUPTED = 130
THREAD_SECONDS = 5.0


def run_until_signal(work: Coroutine[Any, Any, None], save: Callable[[], object]) -> None:
    """Runs `work` on a new event loop. Ctrl-C or SIGTERM cancels it, and raises KeyboardInterrupt once it has ended.

    An exception raised by the handler would land in whichever task was running. If the user's code holds the loop, or
    after a second Ctrl-C, another thread calls `save` and ends the process.
    """
    loop = uvloop.new_event_loop()
    task, was_stopped = loop.create_task(work), False
    # Unlike an event, it may be used in a signal handler. None says that the loop has ended.
    signals: queue.SimpleQueue[int | None] = queue.SimpleQueue()

    def stop(number: int) -> None:
        nonlocal was_stopped
        if not was_stopped:
            was_stopped = True
            loop.call_soon_threadsafe(task.cancel)
            signals.put(number)
        elif number == signal.SIGINT:
            signals.put(number)

    def enforce() -> None:
        if signals.get() is None:
            return
        with contextlib.suppress(queue.Empty):
            if signals.get(timeout=BLOCKED_SECONDS) is None:
                return
        try:
            save()
        finally:
            _exit_now(INTERRUPTED, "Stopped without waiting for the running episodes")

    threading.Thread(target=enforce, daemon=True).start()
    try:
        with handled_by(stop):
            run_until_done(task)
            run_until_done(loop.create_task(end_other_tasks()))
    finally:
        signals.put(None)
        loop.close()
    if not task.cancelled():
        task.result()
    if was_stopped or task.cancelled():
        raise KeyboardInterrupt


def exit_despite_threads(status: int) -> None:
    """Bounds Python's wait at exit for threads that are no daemons, such as those of `asyncio.to_thread`."""
    is_exiting, has_joined = threading.Event(), threading.Event()

    def enforce() -> None:
        is_exiting.wait()
        if not has_joined.wait(THREAD_SECONDS):
            _exit_now(status, "Exiting without waiting for the threads that an agent, a tool or a reward left running")

    threading.Thread(target=enforce, daemon=True).start()
    # These run just before that wait and just after it. Only the private one runs before thread pools are joined.
    threading._register_atexit(is_exiting.set)  # type: ignore[attr-defined]
    atexit.register(has_joined.set)


def _exit_now(status: int, message: str) -> NoReturn:
    # Engines, Ray and reward workers end with this process.
    try:
        console.show_cursor()
        print(message, file=sys.stderr, flush=True)
        sys.stdout.flush()
    finally:
        os._exit(status)
