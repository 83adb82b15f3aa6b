"""Copies a folder to other nodes through Ray's object store, so that they need no shared file system."""

import contextlib
import secrets
import shutil
import threading
from collections import defaultdict, deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from engine_launcher.cluster.placement import this_node
from engine_launcher.processes.scratch import scratch_folder
from rollout.errors import EngineError
from rollout.model import model_files

CHUNK_BYTES = 32 * 2**20
# For each node, so that the store holds little more than 128 MiB for it, whatever the model's size.
CHUNKS_IN_FLIGHT = 4
CHUNK_SECONDS = 300.0


class _Receiver:
    def __init__(self) -> None:
        # Never closed: the folder goes when this actor does.
        self._cleanup = contextlib.ExitStack()
        self._root = self._cleanup.enter_context(scratch_folder())

    def create(self, name: str) -> str:
        (self._root / name).mkdir()
        return str(self._root / name)

    def append(self, name: str, file: str, chunk: np.ndarray) -> None:
        with (self._root / name / file).open("ab") as output:
            output.write(chunk.data)

    def remove(self, name: str) -> None:
        shutil.rmtree(self._root / name, ignore_errors=True)


class Shipper:
    """Copies folders to other nodes, through one receiving actor on each. It is thread-safe."""

    def __init__(self) -> None:
        self._receivers: dict[str, Any] = {}
        self._copies: dict[tuple[Path, str], str] = {}
        self._locks: dict[str, threading.Lock] = defaultdict(threading.Lock)

    def path_on(self, node: str, folder: Path) -> str:
        """The path on `node` of the top-level files of `folder`. The first call copies them there."""
        if node == this_node():
            return str(folder)
        with self._locks[node]:
            try:
                if (folder, node) in self._copies:
                    # The copy lasts only as long as its actor.
                    ray.get(self._receivers[node].__ray_ready__.remote(), timeout=CHUNK_SECONDS)
                else:
                    self._copies[folder, node] = self._send(node, folder)
            except ray.exceptions.RayError as error:
                self._drop_if_dead(node, error)
                raise EngineError(f"the weights did not reach node {node[:8]}: {error}") from None
            return self._copies[folder, node]

    def forget(self, folder: Path) -> None:
        for (source, node), copy in list(self._copies.items()):
            if source == folder and (receiver := self._receivers.get(node)):
                self._copies.pop((source, node), None)
                receiver.remove.remote(Path(copy).name)

    def close(self) -> None:
        receivers, self._receivers = self._receivers, {}
        for receiver in receivers.values():
            ray.kill(receiver)

    def _send(self, node: str, folder: Path) -> str:
        if node not in self._receivers:
            placement = NodeAffinitySchedulingStrategy(node, soft=False)
            self._receivers[node] = ray.remote(num_cpus=0, scheduling_strategy=placement)(_Receiver).remote()
        receiver, name = self._receivers[node], secrets.token_hex(8)
        copy = ray.get(receiver.create.remote(name), timeout=CHUNK_SECONDS)
        writes: deque[Any] = deque()
        try:
            for file, chunk in _chunks(folder):
                if len(writes) == CHUNKS_IN_FLIGHT:
                    ray.get(writes.popleft(), timeout=CHUNK_SECONDS)
                writes.append(receiver.append.remote(name, file, ray.put(chunk)))
            ray.get(list(writes), timeout=CHUNK_SECONDS)
        except BaseException:
            receiver.remove.remote(name)
            raise
        return str(copy)

    def _drop_if_dead(self, node: str, error: Exception) -> None:
        if not isinstance(error, ray.exceptions.RayTaskError):
            ray.kill(self._receivers.pop(node))
            for key in [key for key in self._copies if key[1] == node]:
                del self._copies[key]


def _chunks(folder: Path) -> Iterator[tuple[str, np.ndarray]]:
    for file in model_files(folder):
        for offset in range(0, file.stat().st_size or 1, CHUNK_BYTES):
            yield file.name, np.fromfile(file, np.uint8, CHUNK_BYTES, offset=offset)
