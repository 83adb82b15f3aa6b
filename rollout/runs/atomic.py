"""Writes that are whole or absent, after a kill or a power cut too, and that say so when the disk is full."""

import errno
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rollout.errors import StorageError, require

PARTIAL = ".partial"
# Libraries and Ray wrap the error in their own, so only its words are left to go by.
NO_SPACE = (os.strerror(errno.ENOSPC), os.strerror(errno.EDQUOT))
_JOB_FOLDER = re.compile(r'/[^"]*?runtime_resources/working_dir_files/[^/"]*')


@contextmanager
def writing(path: Path) -> Iterator[None]:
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
    """A path to make a file or a folder at. It becomes `target` when the block ends without an error."""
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
    """Deletes a folder so that nobody finds half of it under its name."""
    delete(folder.rename(folder.with_name(f".{folder.name}{PARTIAL}")))


def delete(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    path.unlink(missing_ok=True)


def require_lasting(path: Path) -> None:
    require(
        not _JOB_FOLDER.search(path.as_posix()),
        f"{path} is in Ray's temporary copy of the working directory, which ends with the job: "
        "give an absolute path for the output",
    )


def without_job_folder(text: str) -> str:
    """Each Ray job has its copy of the working directory in another place."""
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
