"""Kills processes and deletes a folder when their owner ends, even if that is killed.

`python janitor.py FOLDER PID...` waits until standard input closes, and then cleans up. A dead driver's local Ray
agents would otherwise keep running for a minute.
"""

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

import psutil


@contextlib.contextmanager
def cleaned_up(folder: Path, pids: Iterable[int] = ()) -> Iterator[None]:
    """Kills `pids` and deletes `folder` when the block ends, or when this process dies."""
    command = [sys.executable, "-P", __file__, str(folder), *map(str, pids)]
    janitor = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True)
    # It forks, and only its child stays.
    janitor.wait()
    try:
        yield
    finally:
        # Not only the pipe's end: a process forked from this one holds that open.
        janitor.communicate(b"\n")


@contextlib.contextmanager
def scratch_folder(parent: Path | None = None) -> Iterator[Path]:
    folder = Path(tempfile.mkdtemp(prefix="rollout-", dir=parent))
    with cleaned_up(folder):
        yield folder


def main(folder: str, pids: list[str]) -> None:
    processes = []
    for pid in pids:
        # psutil remembers when a process started, so a reused id is safe.
        with contextlib.suppress(psutil.Error):
            processes.append(psutil.Process(int(pid)))
    # Ray kills an exiting actor's direct children.
    if os.fork():
        return
    sys.stdin.readline()
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.kill()
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2:])
