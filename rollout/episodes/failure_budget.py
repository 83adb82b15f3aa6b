"""Stops a run when too many episodes fail, since the ones that survive are a biased sample."""

import logging
import time
from collections import OrderedDict, deque

from rollout.errors import RolloutError, last_line, require
from rollout.records import Group

# In fewer episodes, a short run of bad luck would stop a run.
MIN_WINDOW = 64
SECONDS_BETWEEN_WARNINGS = 30.0

log = logging.getLogger(__name__)


class FailureBudget:
    """Allows `share` of the latest `episodes` to fail, or of all episodes so far if that is None.

    Groups are counted in the order in which they started, because failures tend to finish first.
    """

    def __init__(self, share: float, episodes: int | None) -> None:
        check_failed_share(share)
        self._share = share
        self._min_window = max(episodes or 0, MIN_WINDOW)
        self._latest: deque[bool] = deque(maxlen=episodes and self._min_window)
        self._failed = 0
        # Each episode's error, or None for a group that is still running.
        self._uncounted: OrderedDict[int, list[str | None] | None] = OrderedDict()
        self._last_error = ""
        self._warned_at = -SECONDS_BETWEEN_WARNINGS

    @property
    def uncounted(self) -> int:
        return len(self._uncounted)

    def start(self, number: int) -> None:
        self._uncounted[number] = None

    def finish(self, number: int, group: Group) -> RolloutError | None:
        """Counts a finished group, and returns the error to stop with if the budget is now exceeded."""
        if number in self._uncounted:
            self._uncounted[number] = [episode.error for episode in group]
        while self._uncounted and (errors := self._uncounted[oldest := next(iter(self._uncounted))]):
            del self._uncounted[oldest]
            for error in errors:
                self._count(error)
            if self._failed > self._share * max(len(self._latest), self._min_window):
                return self._error()
        return None

    def if_all_failed(self) -> RolloutError | None:
        return self._error() if self._failed == len(self._latest) > 0 else None

    def _count(self, error: str | None) -> None:
        if len(self._latest) == self._latest.maxlen:
            self._failed -= self._latest[0]
        self._latest.append(error is not None)
        if error is not None:
            self._failed += 1
            self._last_error = error
            if time.monotonic() - self._warned_at >= SECONDS_BETWEEN_WARNINGS:
                self._warned_at = time.monotonic()
                log.warning("An episode failed: %s", last_line(error))

    def _error(self) -> RolloutError:
        return RolloutError(
            f"{self._failed} of the latest {len(self._latest)} episodes failed, which is over max_failed_share. "
            f"The last:\n{self._last_error}"
        )


def check_failed_share(share: float) -> None:
    require(0 <= share < 1, f"max_failed_share must be from 0 to below 1, not {share}")
