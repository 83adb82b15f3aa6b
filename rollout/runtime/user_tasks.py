"""Runs the user's coroutines so that none can end the process, outlast its deadline or hold up a stop.

asyncio gives them all three ways: SystemExit in any task breaks out of the loop, and a timeout or a stop is only an
exception that a task may catch. So their outcome is decided from outside their task.
"""

import asyncio
import contextlib
import contextvars
import ctypes
import logging
import math
import time
from collections.abc import Callable, Coroutine, Generator, Iterator
from typing import Any, NamedTuple, Protocol

from rollout.errors import RolloutError, warn_once
from rollout.runtime.garbage import FullCollections
from rollout.runtime.pacing import Pacer

# How long a cancelled task is waited for. Then it is left running.
GRACE_SECONDS = 2.0
# How long after its cancellation it may still clean up, once everything is closing.
CLEANUP_SECONDS = 5.0

AnyCoroutine = Coroutine[Any, Any, Any]

log = logging.getLogger(__name__)

_owner: contextvars.ContextVar["UserTask | None"] = contextvars.ContextVar("rollout_user_task", default=None)


class WaitClock(Protocol):
    """Measures the waits that are ours, which do not count towards a deadline. They may overlap."""

    @property
    def seconds_queued(self) -> float: ...

    def start_waiting(self) -> None: ...

    def stop_waiting(self) -> None: ...


class Outcome(NamedTuple):
    """How a task ended. One that was cancelled or timed out always has an `error`, whatever it returned."""

    value: Any
    error: BaseException | None
    timed_out: bool


class UserTasks:
    """The user's tasks that end together, such as one client's.

    Attributes:
        endings: Paces their cancellations and the reports of their ends, in one order.
    """

    def __init__(self) -> None:
        self.loop = asyncio.get_running_loop()
        self.endings = Pacer()
        self.is_closed = False
        self.collections = FullCollections()
        # When each was cancelled.
        self._left_running: dict[asyncio.Task[Any], float] = {}

    def leave_running(self, task: asyncio.Task[Any]) -> None:
        warn_once(
            log,
            f"An agent or a reward still runs {GRACE_SECONDS:g} s after it was cancelled, and is no longer waited for. "
            "If it has a bare `except:`, write `except Exception:`",
        )
        self._left_running[task] = time.monotonic() - GRACE_SECONDS
        task.add_done_callback(self._forget)

    async def close(self) -> None:
        """Waits for those that still clean up. From then on, a task that ignores a cancellation is not resumed."""
        try:
            while (
                self._left_running and time.monotonic() < next(reversed(self._left_running.values())) + CLEANUP_SECONDS
            ):
                await asyncio.sleep(0.05)
        finally:
            self.is_closed = True
            self.collections.close()
            self.endings.call_each(asyncio.Task.cancel, list(self._left_running))

    def _forget(self, task: asyncio.Task[Any]) -> None:
        del self._left_running[task]
        if not task.cancelled():
            task.exception()


class UserTask:
    """Runs `coroutine` in `context`, which it takes over, and calls `on_end` exactly once.

    It is cancelled after `timeout` seconds, not counting those on `clock`.
    """

    __slots__ = ("_due", "_is_cancelled", "_on_end", "_task", "_timed_out", "_timeout", "_timer", "clock", "tasks")

    def __init__(
        self,
        tasks: UserTasks,
        coroutine: AnyCoroutine,
        context: contextvars.Context,
        clock: WaitClock,
        timeout: float,
        on_end: Callable[[Outcome], object],
    ) -> None:
        self.tasks, self.clock = tasks, clock
        self._timeout, self._due = timeout, time.monotonic() - clock.seconds_queued + timeout
        self._on_end: Callable[[Outcome], object] | None = on_end
        self._is_cancelled = self._timed_out = False
        self._timer: asyncio.TimerHandle | None = None
        if not isinstance(factory := tasks.loop.get_task_factory(), _GuardingFactory):
            tasks.loop.set_task_factory(_GuardingFactory(factory))
        tasks.collections.count(+1)
        context.run(_owner.set, self)
        self._task = tasks.loop.create_task(coroutine, context=context)
        self._task.add_done_callback(self._end_soon, context=context)
        if timeout < math.inf:
            self._timer = tasks.loop.call_later(timeout, self._check_soon, context=context)

    def cancel(self) -> None:
        if self._is_running():
            self._is_cancelled = True
            self._task.cancel()
            self._set_timer(GRACE_SECONDS, self._end_soon)

    def bring_forward(self, seconds: float) -> None:
        self._due -= seconds

    def _is_running(self) -> bool:
        return self._on_end is not None and not (self._is_cancelled or self._task.done())

    def _check_soon(self) -> None:
        self.tasks.endings.call(self._check_deadline)

    def _check_deadline(self) -> None:
        if self._is_running():
            if (left := self._due + self.clock.seconds_queued - time.monotonic()) > 0:
                self._set_timer(max(left, self._timeout / 100), self._check_soon)
            else:
                self._timed_out = True
                self.cancel()

    def _set_timer(self, seconds: float, callback: Callable[[], None]) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = self.tasks.loop.call_later(seconds, callback)

    def _end_soon(self, _: object = None) -> None:
        self.tasks.endings.call(self._end)

    def _end(self) -> None:
        on_end, self._on_end = self._on_end, None
        if on_end is None:
            return
        if self._timer:
            self._timer.cancel()
        # The task's context refers to this object, and that cycle would wait for the garbage collector.
        task, self._timer = self._task, None
        del self._task
        self.tasks.collections.count(-1)
        value, error = _result_of(task) if task.done() else (None, None)
        if not task.done():
            self.tasks.leave_running(task)
        if self._is_cancelled and error is None:
            value, error = None, RolloutError("it caught its cancellation, or was slow to clean up")
        on_end(Outcome(value, error, self._timed_out))


def _result_of(task: asyncio.Task[Any]) -> tuple[Any, BaseException | None]:
    try:
        error = task.exception()
    except asyncio.CancelledError as cancellation:
        # Without this frame, which leads back to the caller's variables.
        return None, cancellation.with_traceback(cancellation.__traceback__ and cancellation.__traceback__.tb_next)
    return (None, error) if error else (task.result(), None)


async def run_user_code(coroutine: AnyCoroutine, timeout: float = math.inf) -> Any:
    """Awaits `coroutine` as a `UserTask`. Its failures are all of type `Exception`, and its timeout a TimeoutError."""
    owner, outcomes, ended = _owner.get(), [], asyncio.Event()
    tasks = owner.tasks if owner and owner.tasks.loop is asyncio.get_running_loop() else UserTasks()

    def on_end(outcome: Outcome) -> None:
        outcomes.append(outcome)
        ended.set()

    task = UserTask(tasks, coroutine, contextvars.copy_context(), _Waits(), timeout, on_end)
    try:
        await ended.wait()
    finally:
        task.cancel()
        await ended.wait()
        if not owner or tasks is not owner.tasks:
            await tasks.close()
    value, error, timed_out = outcomes.pop()
    if timed_out:
        raise TimeoutError(f"it took over {timeout:g} s") from error
    if error is None:
        return value
    if isinstance(error, Exception):
        raise error
    raise RuntimeError(f"the function raised {error!r}") from error


@contextlib.contextmanager
def deadline_paused() -> Iterator[None]:
    """Stops the clock of the user's task that this code works for, if there is one. Its threads may call it too."""
    owner = _owner.get()
    if owner is None:
        yield
        return
    _call_on(owner.tasks.loop, owner.clock.start_waiting)
    try:
        yield
    finally:
        _call_on(owner.tasks.loop, owner.clock.stop_waiting)


def count_towards_deadline(seconds: float) -> None:
    """Takes back the part of a pause that was the task's own work. A loop of such work would never time out."""
    if owner := _owner.get():
        owner.bring_forward(seconds)


def is_user_task(task: asyncio.Task[Any]) -> bool:
    return isinstance(task.get_coro(), _Guard)


def _call_on(loop: asyncio.AbstractEventLoop, function: Callable[[], None]) -> None:
    if asyncio._get_running_loop() is loop:
        function()
    else:
        # A thread may outlive the loop.
        with contextlib.suppress(RuntimeError):
            loop.call_soon_threadsafe(function)


class _Waits:
    """A `WaitClock` for a task that makes no requests."""

    def __init__(self) -> None:
        self._waiting = 0
        self._waited = self._since = 0.0

    @property
    def seconds_queued(self) -> float:
        return self._waited + (time.monotonic() - self._since if self._waiting else 0)

    def start_waiting(self) -> None:
        self._waited, self._since, self._waiting = self.seconds_queued, time.monotonic(), self._waiting + 1

    def stop_waiting(self) -> None:
        self._waited, self._since, self._waiting = self.seconds_queued, time.monotonic(), self._waiting - 1


class _GuardingFactory:
    """A loop's task factory that guards each `UserTask` and the tasks that it starts, and changes no other."""

    def __init__(self, earlier: Callable[..., Any] | None) -> None:
        self._earlier = earlier

    def __call__(self, loop: asyncio.AbstractEventLoop, coroutine: Any, **options: Any) -> Any:
        context = options.get("context")
        owner = _owner.get() if context is None else context.get(_owner)
        if owner and asyncio.iscoroutine(coroutine):
            coroutine = _Guard(coroutine, owner.tasks)
        if self._earlier:
            return self._earlier(loop, coroutine, **options)
        return asyncio.Task(coroutine, loop=loop, **options)


class _Guard(Coroutine[Any, Any, Any]):
    """Stands between a task and its coroutine. Unlike an `async def`, it can end without the coroutine's consent."""

    __slots__ = ("_coroutine", "_is_abandoned", "_tasks")

    def __init__(self, coroutine: Any, tasks: UserTasks) -> None:
        self._coroutine = coroutine
        self._tasks = tasks
        self._is_abandoned = False

    def send(self, value: Any) -> Any:
        if self._is_abandoned:
            raise asyncio.CancelledError
        try:
            return self._coroutine.send(value)
        except SystemExit as error:
            raise _exit_as_failure(error) from error

    def throw(self, *error: Any) -> Any:
        if self._is_abandoned:
            raise asyncio.CancelledError
        if self._tasks.is_closed and (task := asyncio.current_task()) and task.cancelling():
            task.get_loop().call_later(GRACE_SECONDS, self._abandon, task, task.cancelling())
        try:
            return self._coroutine.throw(*error)
        except SystemExit as system_exit:
            raise _exit_as_failure(system_exit) from system_exit
        finally:
            # Its traceback has this frame.
            del error

    def close(self) -> None:
        if not self._is_abandoned:
            self._coroutine.close()

    def __await__(self) -> Generator[Any, None, Any]:
        return self._coroutine.__await__()  # type: ignore[no-any-return]

    def __getattr__(self, name: str) -> Any:
        # asyncio, anyio and debuggers read a task's name and frames.
        return getattr(self._coroutine, name)

    def _abandon(self, task: asyncio.Task[Any], cancellations: int) -> None:
        # A timeout of the task's own has taken its cancellation back by now.
        if not (task.done() or self._is_abandoned) and task.cancelling() >= cancellations:
            self._is_abandoned = True
            # Never freed: that would raise GeneratorExit in it, and a loop that catches everything would spin for ever.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._coroutine))
            task.cancel()


def _exit_as_failure(error: SystemExit) -> RuntimeError:
    return RuntimeError(f"a task raised {error!r}, as sys.exit() does")
