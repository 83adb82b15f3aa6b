"""The order in which a stream issues its tasks, and which were delivered or dropped."""

import functools
import random
from collections import Counter, deque
from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from rollout.errors import require
from rollout.records import Task
from rollout.sampling import derive_seed


class Assignment(NamedTuple):
    """One task, to be rolled out as one group. `task_id` is its position in the list of tasks."""

    epoch: int
    task_id: int
    task: Task


class Position(msgspec.Struct, frozen=True, kw_only=True):
    """A stream's progress, for resuming. `msgspec.json` writes and reads it.

    Tasks are numbered as they are issued, through all epochs. `pending` has the numbers of those that were
    neither delivered nor dropped, and `dropped` counts by reason.
    """

    seed: int
    tasks: int
    shuffle: bool
    issued: int = 0
    delivered: int = 0
    pending: tuple[int, ...] = ()
    dropped: dict[str, int] = {}


class TaskOrder:
    def __init__(
        self, tasks: Sequence[Task], epochs: int | None, shuffle: bool, seed: int, start: Position | None
    ) -> None:
        require(tasks, "there are no tasks")
        require(epochs is None or epochs >= 1, f"epochs must be at least 1, or None, not {epochs}")
        self._initial = Position(seed=seed, tasks=len(tasks), shuffle=shuffle)
        start = start or self._initial
        for name in ("seed", "tasks", "shuffle"):
            saved, current = getattr(start, name), getattr(self._initial, name)
            require(saved == current, f"start is from a stream with {name}={saved}, but this one has {name}={current}")
        self.delivered = start.delivered
        self._tasks = tasks
        self._end = None if epochs is None else epochs * len(tasks)
        self._issued = start.issued
        self._pending = set(start.pending)
        self._to_reissue = deque(start.pending)
        self._dropped = Counter(start.dropped)
        self._shuffled = functools.lru_cache(maxsize=2)(functools.partial(_shuffled, len(tasks), seed))

    def issue(self) -> int | None:
        """The next task's number, or None after the last epoch."""
        if self._to_reissue:
            return self._to_reissue.popleft()
        if self._end is not None and self._issued >= self._end:
            return None
        self._pending.add(self._issued)
        self._issued += 1
        return self._issued - 1

    def assignment(self, number: int) -> Assignment:
        epoch, index = divmod(number, len(self._tasks))
        task_id = self._shuffled(epoch)[index] if self._initial.shuffle else index
        return Assignment(epoch, task_id, self._tasks[task_id])

    def deliver(self, number: int) -> None:
        self._pending.remove(number)
        self.delivered += 1

    def drop(self, number: int, reason: str) -> None:
        self._pending.remove(number)
        self._dropped[reason] += 1

    def position(self) -> Position:
        return msgspec.structs.replace(
            self._initial,
            issued=self._issued,
            delivered=self.delivered,
            pending=tuple(sorted(self._pending)),
            dropped=dict(self._dropped),
        )


def _shuffled(count: int, seed: int, epoch: int) -> list[int]:
    order = list(range(count))
    random.Random(derive_seed(seed, "order", epoch)).shuffle(order)
    return order
