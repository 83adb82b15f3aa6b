"""Decides when failed episodes are too many to go on: what survives them is a biased sample."""

import logging
import time
from collections import deque

from rollout.errors import RolloutError, require
from rollout.records import Group

# In fewer episodes, a short run of bad luck would stop a run.
MIN_WINDOW = 64
SECONDS_BETWEEN_WARNINGS = 30.0

log = logging.getLogger(__name__)


class FailureBudget:
    """Allows `share` of the latest `episodes` to fail."""

    def __init__(self, share: float, episodes: int) -> None:
        check_failed_share(share)
        self._share = share
        self._window = max(episodes, MIN_WINDOW)
        self._latest: deque[bool] = deque()
        self._failed = 0
        self._last_error = ""
        self._warned_at = -SECONDS_BETWEEN_WARNINGS

    def add(self, group: Group) -> RolloutError | None:
        """The error to stop with, if the budget is now spent."""
        for episode in group:
            self._latest.append(episode.error is not None)
            self._failed += self._latest[-1]
            if len(self._latest) > self._window:
                self._failed -= self._latest.popleft()
            if episode.error is not None:
                self._last_error = episode.error
                self._warn()
        return self._error() if self._failed > self._share * self._window else None

    def if_all_failed(self) -> RolloutError | None:
        return self._error() if self._failed == len(self._latest) > 0 else None

    def _warn(self) -> None:
        if time.monotonic() - self._warned_at >= SECONDS_BETWEEN_WARNINGS:
            self._warned_at = time.monotonic()
            log.warning("An episode failed: %s", self._last_error.strip().splitlines()[-1])

    def _error(self) -> RolloutError:
        return RolloutError(
            f"{self._failed} of the latest {len(self._latest)} episodes failed, which is over max_failed_share. "
            f"The last:\n{self._last_error}"
        )


def check_failed_share(share: float) -> None:
    require(0 <= share < 1, f"max_failed_share must be from 0 to below 1, not {share}")
