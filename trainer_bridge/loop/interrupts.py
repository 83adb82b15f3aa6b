"""Turns SIGTERM into an orderly stop, and defers a stop until work that cannot be left half done has finished."""

import logging
import signal
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

from rollout.runtime.signals import handled_by, interrupt_once

log = logging.getLogger(__name__)


def stopping_on_sigterm() -> AbstractContextManager[None]:
    """Makes SIGTERM unwind as Ctrl-C does, where it would otherwise end the process on the spot."""
    is_fatal = signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    return handled_by(interrupt_once, [signal.SIGTERM] if is_fatal else [])


@contextmanager
def uninterrupted(work: str) -> Iterator[None]:
    """Defers SIGINT and SIGTERM until the block ends. A Ctrl-C after either takes effect at once."""
    received: list[int] = []
    deferring = ExitStack()

    def postpone(number: int) -> None:
        if not received:
            received.append(number)
            log.warning("Stopping after %s. Press Ctrl-C again to stop now", work)
        elif number == signal.SIGINT:
            received.clear()
            deferring.close()
            signal.raise_signal(number)

    with deferring:
        deferring.enter_context(handled_by(postpone))
        yield
    if received:
        signal.raise_signal(received[0])
