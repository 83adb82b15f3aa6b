"""Defers Ctrl-C until work that cannot be left half done has finished."""

import logging
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

log = logging.getLogger(__name__)


@contextmanager
def uninterrupted(work: str) -> Iterator[None]:
    """Defers the first SIGINT or SIGTERM until the block ends. A second one takes effect at once."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    received: list[int] = []
    earlier = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    # A handler that was not set from Python could not be put back.
    earlier = {number: handler for number, handler in earlier.items() if handler not in (None, signal.SIG_IGN)}

    def restore() -> None:
        for number, handler in earlier.items():
            signal.signal(number, handler)

    def postpone(number: int, _: object) -> None:
        received.append(number)
        restore()
        log.warning("Stopping after %s. Press Ctrl-C again to stop now", work)

    for number in earlier:
        signal.signal(number, postpone)
    try:
        yield
    finally:
        restore()
    if received:
        signal.raise_signal(received[0])
