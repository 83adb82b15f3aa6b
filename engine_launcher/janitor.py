"""`python janitor.py FOLDER PID...` waits until standard input closes, then ends the processes and the folder.

When a driver is killed, its local Ray's agents go on for a minute, trying to report that to the dead cluster.
"""

import contextlib
import shutil
import sys

import psutil


def main(folder: str, pids: list[str]) -> None:
    processes = []
    for pid in pids:
        # psutil remembers when a process started, so a reused id is safe.
        with contextlib.suppress(psutil.Error):
            processes.append(psutil.Process(int(pid)))
    sys.stdin.read()
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.kill()
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2:])
