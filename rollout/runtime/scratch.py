"""Temporary folders that the next run deletes if their owner could not.

The owner holds a lock on a file inside, which the kernel releases however it ends.
"""

import contextlib
import fcntl
import os
import secrets
import shutil
import socket
import tempfile
from collections.abc import Iterator
from pathlib import Path

PREFIX = "rollout-"
# With the machine's name, since a lock on a shared file system may not be seen from another.
LOCK_FILE = f".owner-{socket.gethostname()}"


def locked_folder(parent: Path | None = None, label: str = "") -> contextlib.AbstractContextManager[Path]:
    """A new private folder in `parent`, or in the temporary directory. Ownerless ones there are deleted first."""
    return create_locked(new_path(parent, label))


def new_path(parent: Path | None, label: str) -> Path:
    # Short, since Ray's sockets lie below it.
    return Path(parent or tempfile.gettempdir(), PREFIX + label + secrets.token_urlsafe(6)).absolute()


@contextlib.contextmanager
def create_locked(folder: Path) -> Iterator[Path]:
    _clear_ownerless(folder.parent)
    folder.mkdir(mode=0o700)
    with contextlib.ExitStack() as stack:
        stack.callback(_delete, folder)
        lock = stack.enter_context((new := folder / ".owner").open("w"))
        # Named only once it is locked. On a file system without locks, the folder is never taken for ownerless.
        with contextlib.suppress(OSError):
            fcntl.flock(lock, fcntl.LOCK_EX)
            new.rename(folder / LOCK_FILE)
        yield folder


def _clear_ownerless(parent: Path) -> None:
    for folder in parent.glob(f"{PREFIX}*"):
        with contextlib.suppress(OSError):
            if folder.lstat().st_uid == os.getuid() and not folder.is_symlink():
                with (folder / LOCK_FILE).open("r+") as lock:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    _delete(folder)


def _delete(folder: Path) -> None:
    # The lock file goes last, so that a deletion that is cut short is finished by the next run.
    with contextlib.suppress(OSError):
        for path in folder.iterdir():
            if path.is_dir():
                shutil.rmtree(path, ignore_errors=True)
    shutil.rmtree(folder, ignore_errors=True)
