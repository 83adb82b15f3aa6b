"""The signals that stop a run. A second Ctrl-C asks to hurry; a second SIGTERM is only a scheduler's echo."""

import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


@contextmanager
def handled_by(handler: Callable[[int], object], numbers: Iterable[int] = STOP_SIGNALS) -> Iterator[None]:
    """Gives these signals to `handler` inside the block, unless they are ignored or this is not the main thread."""
    is_main = threading.current_thread() is threading.main_thread()
    earlier = {number: signal.getsignal(number) for number in numbers if is_main}
    # A handler that was not set from Python could not be put back.
    earlier = {number: found for number, found in earlier.items() if found not in (None, signal.SIG_IGN)}
    try:
        for number in earlier:
            signal.signal(number, lambda number, _: handler(number))
        yield
    finally:
        for number, found in earlier.items():
            signal.signal(number, found)


def interrupt_once(*_: object) -> None:
    """A handler that raises KeyboardInterrupt, unless one is already unwinding, and may be saving a checkpoint."""
    error, seen = sys.exception(), []
    while error is not None and error not in seen:
        if isinstance(error, KeyboardInterrupt):
            return
        seen.append(error)
        error = error.__context__
    raise KeyboardInterrupt


@contextmanager
def children_ignoring_sigterm() -> Iterator[None]:
    """Processes that this thread starts inside the block, and their descendants, never get SIGTERM.

    Slurm and systemd send it to every process of a job at once. A blocked signal stays blocked in a child, also in one
    that sets a handler for it.
    """
    earlier = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, earlier)
