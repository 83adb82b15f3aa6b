"""Temporary folders that go with their owner. If its janitor is killed too, the next run deletes them."""

import contextlib
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from engine_launcher.processes import janitor
from rollout.errors import LaunchError
from rollout.runtime.scratch import create_locked, new_path
from rollout.runtime.signals import children_ignoring_sigterm


@contextlib.contextmanager
def scratch_folder(parent: Path | None = None, label: str = "") -> Iterator[Path]:
    """A folder that is deleted when the block ends, or when this process dies."""
    folder = new_path(parent, label)
    # Without a mark, or another janitor could kill this one before its work.
    environment = {name: value for name, value in os.environ.items() if name != janitor.MARK}
    # Before the folder exists, since this process may be killed while the janitor starts.
    with children_ignoring_sigterm():
        process = subprocess.Popen(
            [sys.executable, "-P", janitor.__file__, str(folder)],
            env=environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,
        )
    with contextlib.ExitStack() as stack:
        try:
            # It forks, and only its child stays. Until then, Ray kills it a moment before an actor that is ending.
            if process.wait() < 0:
                raise LaunchError("the process that deletes temporary files was killed as it started: try again")
            yield stack.enter_context(create_locked(folder))
        finally:
            # Not only the pipe's end: a process forked from this one holds that open.
            process.communicate(b"\n")


def ending_with(folder: Path) -> dict[str, str]:
    """The environment variables that have a process and its descendants killed when this scratch folder goes."""
    # Ray's workers set their titles, which otherwise overwrites the environment that other processes can read.
    return {janitor.MARK: str(folder), "SPT_NOENV": "1"}
