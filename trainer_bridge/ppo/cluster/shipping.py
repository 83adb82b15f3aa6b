"""Brings folders to the workers on other nodes, and their files back, through Ray's object store.

A node that sees the driver's folder, as on a shared file system, uses that. Each call checks, and a wrong "no", as from
a stale cache of NFS, costs only a copy.
"""

import logging
import tempfile
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from rollout.errors import warn_once
from rollout.runs.atomic import writing
from rollout.runtime.scratch import locked_folder

CHUNK_BYTES = 32 * 2**20
# So that the store holds little more than 128 MiB, whatever the model's size.
CHUNKS_IN_FLIGHT = 4

log = logging.getLogger(__name__)


class NodeFiles:
    """The part of a worker that reads and writes its node's files for the driver. It has one copy at a time."""

    def __init__(self) -> None:
        self._copy = ExitStack()

    def stamps(self, files: Sequence[Path]) -> list[tuple[int, int] | None]:
        return list(map(_stamp, files))

    def new_copy(self) -> Path:
        return self._copy.enter_context(locked_folder(label="trainer-")) / "copy"

    def delete_copy(self) -> None:
        self._copy.close()

    def sizes(self, folder: Path) -> dict[Path, int]:
        return {file: file.stat().st_size for file in folder.rglob("*") if file.is_file()}

    def read(self, file: Path, offset: int, size: int) -> bytes:
        return _read(file, offset, size)

    def write(self, file: Path, offset: int, chunk: bytes) -> None:
        _write(file, offset, chunk)


class Shipper:
    """`receivers` has a `NodeFiles` actor for each other node, and `wait` gets the results of calls to them."""

    def __init__(self, receivers: Mapping[str, Any], wait: Callable[[list[Any]], list[Any]]) -> None:
        self._receivers = receivers
        self._wait = wait

    @contextmanager
    def sending(self, folder: Path, list_files: Callable[[Path], list[Path]]) -> Iterator[dict[str, Path]]:
        """Copies files of `folder` to the nodes that lack them, and yields each such node's copy.

        A copy is deleted after the calls that its receiver was given inside the block.
        """
        import ray

        files = list_files(folder) if self._receivers and folder.is_dir() else []
        with self._copies(files) as copies:
            writes: deque[list[Any]] = deque()
            for file, offset in _chunks({file: file.stat().st_size for file in files} if copies else {}):
                if len(writes) == CHUNKS_IN_FLIGHT:
                    self._wait(writes.popleft())
                name, chunk = file.relative_to(folder), ray.put(_read(file, offset, CHUNK_BYTES))
                writes.append(
                    [self._receivers[node].write.remote(copies[node] / name, offset, chunk) for node in copies]
                )
            self._wait([call for calls in writes for call in calls])
            yield copies

    @contextmanager
    def fetching(self, folder: Path) -> Iterator[dict[str, Path]]:
        """Yields another place for each node that does not see `folder`, and then moves what is there into it."""
        folder.mkdir(parents=True, exist_ok=True)
        with ExitStack() as stack:
            with tempfile.NamedTemporaryFile(dir=folder, prefix=".") as marker:
                copies = stack.enter_context(self._copies([Path(marker.name)]))
            yield copies
            for node, copy in copies.items():
                receiver = self._receivers[node]
                chunks = _chunks(self._wait([receiver.sizes.remote(copy)])[0])
                for start in range(0, len(chunks), CHUNKS_IN_FLIGHT):
                    some = chunks[start : start + CHUNKS_IN_FLIGHT]
                    contents = self._wait([receiver.read.remote(*chunk, CHUNK_BYTES) for chunk in some])
                    for (file, offset), content in zip(some, contents, strict=True):
                        _write(folder / file.relative_to(copy), offset, content)

    @contextmanager
    def _copies(self, files: list[Path]) -> Iterator[dict[str, Path]]:
        """A temporary folder on each node where `files` are absent, or differ in size or age."""
        expected = list(map(_stamp, files))
        found = self._wait([receiver.stamps.remote(files) for receiver in self._receivers.values()])
        nodes = [node for node, stamps in zip(self._receivers, found, strict=True) if stamps != expected]
        if nodes:
            warn_once(
                log,
                "Some of the trainer's nodes do not see the driver's files, so models and checkpoints travel through "
                "Ray and those nodes' TMPDIR. A shared file system would be faster",
            )
        try:
            copies = self._wait([self._receivers[node].new_copy.remote() for node in nodes])
            yield dict(zip(nodes, copies, strict=True))
        finally:
            for node in nodes:
                self._receivers[node].delete_copy.remote()


def _stamp(file: Path) -> tuple[int, int] | None:
    try:
        return (status := file.stat()).st_size, status.st_mtime_ns
    except OSError:
        return None


def _chunks(sizes: Mapping[Path, int]) -> list[tuple[Path, int]]:
    return [(file, offset) for file, size in sizes.items() for offset in range(0, size or 1, CHUNK_BYTES)]


def _read(file: Path, offset: int, size: int) -> bytes:
    with file.open("rb") as source:
        source.seek(offset)
        return source.read(size)


def _write(file: Path, offset: int, chunk: bytes) -> None:
    """A file's chunks come in order."""
    with writing(file):
        file.parent.mkdir(parents=True, exist_ok=True)
        with file.open("ab" if offset else "wb") as output:
            output.write(chunk)
