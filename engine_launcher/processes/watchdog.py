"""Runs a command, and ends its whole process group when it exits or when standard input closes.

Run by path, as the leader of a new group: `python watchdog.py COMMAND...`. The owner holds the other end of
standard input, and the kernel closes that however the owner dies.
"""

import os
import select
import signal
import sys
import time

GRACE_SECONDS = 5.0
POLL_SECONDS = 0.1


def watch(leader: int) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    while os.getppid() == leader and not select.select([0], [], [], POLL_SECONDS)[0]:
        pass
    os.killpg(leader, signal.SIGTERM)
    deadline = time.monotonic() + GRACE_SECONDS
    while os.getppid() == leader and time.monotonic() < deadline:
        time.sleep(POLL_SECONDS)
    os.killpg(leader, signal.SIGKILL)


def main(command: list[str]) -> None:
    # Ray blocks signals in its workers, and a blocked signal stays blocked in their children.
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    leader = os.getpid()
    # The watcher is the command's child, not the owner's: Ray kills an exiting actor's direct children.
    if os.fork() == 0:
        watch(leader)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.execv(command[0], command)


if __name__ == "__main__":
    main(sys.argv[1:])
