"""Atomic writes, which are whole or absent even after a kill or a power cut, and which report a full disk."""

import errno
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rollout.errors import StorageError, require

PARTIAL = ".partial"
# Libraries and Ray wrap the error in their own, so only its message identifies it.
NO_SPACE = (os.strerror(errno.ENOSPC), os.strerror(errno.EDQUOT))
_JOB_FOLDER = re.compile(r'/[^"]*?runtime_resources/working_dir_files/[^/"]*')


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turns a full-disk error inside the block into a `StorageError` that names `path`."""
    try:
        yield
    except StorageError:
        raise
    except Exception as error:
        if not any(words in str(error) for words in NO_SPACE):
            raise
        raise StorageError(
            f"the disk is full: {path} could not be written. Nothing saved earlier was touched. "
            "Free some space, and run the same command again"
        ) from error


@contextmanager
def staged(target: Path) -> Iterator[Path]:
    """Yields a temporary path for a file or a folder, and renames it to `target` if the block succeeds."""
    # Parquet readers skip names that start with a dot.
    partial = target.with_name(f".{target.name}{PARTIAL}")
    try:
        with writing(target):
            target.parent.mkdir(exist_ok=True)
            yield partial
            for path in (*partial.rglob("*"), partial):
                _sync(path)
            partial.replace(target)
            _sync(target.parent)
    finally:
        delete(partial)


def discard(folder: Path) -> None:
    """Deletes a folder atomically, so that nobody finds half of it under its name."""
    delete(folder.rename(folder.with_name(f".{folder.name}{PARTIAL}")))


def delete(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    path.unlink(missing_ok=True)


def require_lasting(path: Path) -> None:
    """Refuses a path in a Ray job's temporary working directory."""
    require(
        not _JOB_FOLDER.search(path.as_posix()),
        f"{path} is in Ray's temporary copy of the working directory, which ends with the job: "
        "give an absolute path for the output",
    )


def without_job_folder(text: str) -> str:
    """Replaces a Ray job's working directory in `text` with ".", since each job has its copy in another place."""
    return _JOB_FOLDER.sub(".", text)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        # Some network file systems cannot sync a folder.
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise
    finally:
        os.close(descriptor)
