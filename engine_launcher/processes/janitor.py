"""Kills processes and deletes a folder when their owner ends, even if that is killed.

`python janitor.py FOLDER` waits until standard input closes. Then it kills the processes that have FOLDER in their
environment as `MARK`, and deletes it. A dead driver's local Ray agents would otherwise keep running for a minute.
"""

import contextlib
import os
import shutil
import sys
import time

import psutil

MARK = "ROLLOUT_ENDS_WITH"
KILL_SECONDS = 10.0


def kill_marked(folder: str) -> bool:
    """Returns whether there were any."""
    found = False
    for pid in psutil.pids():
        with contextlib.suppress(psutil.Error, OSError):
            if (process := psutil.Process(pid)).environ().get(MARK) == folder:
                process.kill()
                found = True
    return found


def main(folder: str) -> None:
    # Ray kills an exiting actor's direct children.
    if os.fork():
        return
    sys.stdin.readline()
    deadline = time.monotonic() + KILL_SECONDS
    # Again, since one may have been starting another.
    while kill_marked(folder) and time.monotonic() < deadline:
        time.sleep(0.05)
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main(sys.argv[1])
