"""Settings of the interpreter that keep the training thread from holding up the client's event loop."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager

# The loop gives up the GIL for each socket that it reads. Beside a busy thread it waits this long to have it back.
SWITCH_SECONDS = 0.0005


@contextmanager
def favouring_the_event_loop() -> Iterator[None]:
    earlier = sys.getswitchinterval()
    sys.setswitchinterval(min(earlier, SWITCH_SECONDS))
    # A full collection would walk all of torch's objects, and stop the client for a third of a second each time.
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()
        sys.setswitchinterval(earlier)
