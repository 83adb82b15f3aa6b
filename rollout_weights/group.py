"""A collective of the trainer's workers and the relays, apart from any other that those processes are in.

Engines are never members: one that died would break the group, and vLLM's and SGLang's own must not be disturbed.
"""

import contextlib
import os
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from datetime import timedelta
from typing import Any, Literal, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from rollout_weights.memory import TransferError, visible_gpus
from rollout_weights.rendezvous import join_store

Backend = Literal["gloo", "nccl"]
# For joining, and for each bucket.
TIMEOUT = timedelta(seconds=60)


class Meeting(NamedTuple):
    """Where a group meets. `addresses` has the one on which each member listens, by rank."""

    backend: Backend
    store_address: str
    store_port: int
    addresses: list[str]


class Seat(NamedTuple):
    """What a process brings to a group: its GPU's UUID, if it has one, and the interface that NCCL is held to."""

    gpu: str | None
    nccl_interface: str | None


def own_seat() -> Seat:
    has_nccl = torch.cuda.is_available() and dist.is_nccl_available()
    return Seat(visible_gpus()[torch.cuda.current_device()] if has_nccl else None, os.environ.get("NCCL_SOCKET_IFNAME"))


class Group:
    """Joins a group, and proves it with a broadcast from the first member and one from the last."""

    def __init__(self, meeting: Meeting, rank: int) -> None:
        self.rank = rank
        on_gpu = meeting.backend == "nccl"
        self.device = torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")
        self._backend: Any = None
        joined: Future[None] = Future()
        # In a thread, because NCCL has no timeout for connecting.
        threading.Thread(target=self._join, args=(meeting, joined), daemon=True).start()
        try:
            joined.result(2 * TIMEOUT.total_seconds())
        except BaseException:
            self.close()
            raise

    def broadcast(self, data: Tensor, root: int) -> None:
        options = dist.BroadcastOptions()
        options.rootRank, options.timeout = root, TIMEOUT
        self._backend.broadcast([data], options).wait()

    def close(self) -> None:
        """Drops the connections, so that members that still wait for this one fail at once."""
        backend, self._backend = self._backend, None
        if backend:
            backend.abort()

    def _join(self, meeting: Meeting, joined: Future[None]) -> None:
        try:
            self._backend = self._connect(meeting)
            for root in (0, len(meeting.addresses) - 1):
                expected = torch.arange(256, device=self.device) + root
                self.broadcast(data := expected * (root == self.rank), root)
                if not data.equal(expected):
                    raise TransferError(f"a test broadcast over {meeting.backend} arrived changed")
            joined.set_result(None)
        except Exception as error:
            joined.set_exception(error)

    def _connect(self, meeting: Meeting) -> Any:
        store, size = join_store(meeting.store_address, meeting.store_port), len(meeting.addresses)
        if meeting.backend == "gloo":
            options = dist.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
            options._devices = [dist.ProcessGroupGloo.create_device(hostname=meeting.addresses[self.rank])]
            options._timeout = TIMEOUT
            return dist.ProcessGroupGloo(store, self.rank, size, options)
        torch.cuda.set_device(self.device)
        options = dist.ProcessGroupNCCL.Options()
        options._timeout = TIMEOUT
        # Otherwise a timeout ends the whole process, which may be the trainer's.
        with _variable("TORCH_NCCL_BLOCKING_WAIT", "1"):
            return dist.ProcessGroupNCCL(store, self.rank, size, options)


@contextlib.contextmanager
def _variable(name: str, value: str) -> Iterator[None]:
    before, os.environ[name] = os.environ.get(name), value
    try:
        yield
    finally:
        del os.environ[name]
        os.environ.update({} if before is None else {name: before})


class Member:
    """A process's place in a group. Its methods return a failure as text, since the process must outlive it."""

    def __init__(self) -> None:
        self._group: Group | None = None

    def seat(self) -> Seat:
        return own_seat()

    def join(self, meeting: Meeting, rank: int) -> str | None:
        self.leave()
        with self._failures() as failures:
            self._group = Group(meeting, rank)
        return failures[0] if failures else None

    def leave(self) -> None:
        group, self._group = self._group, None
        if group:
            group.close()

    @contextlib.contextmanager
    def _failures(self) -> Iterator[list[str]]:
        failures: list[str] = []
        try:
            yield failures
        except (RuntimeError, OSError, TransferError) as error:
            failures.append(str(error).partition("\n")[0] or type(error).__name__)
            self.leave()

    def _joined(self) -> Group:
        if not self._group:
            raise TransferError("it has left the group")
        return self._group
