"""The seam for ways of moving weights to the engines."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

from rollout.client.replica import Replica
from rollout.errors import EngineError


class WeightTransport(ABC):
    """Moves one version of the weights. `WeightUpdater` does the rest: it pauses, drains, verifies and admits.

    The calls come in this order: `open`, then `prepare` and `send` for each round of the update and for each replica
    that recovers later, and `close` once another version has replaced this one or no replica took it.
    """

    @property
    @abstractmethod
    def can_resend(self) -> bool:
        """Whether it still works, now that the trainer has moved on. If not, a restarted replica awaits an update."""

    @abstractmethod
    async def open(self) -> None:
        """Takes hold of the weights. The engines still generate."""

    @abstractmethod
    async def prepare(self, replicas: Sequence[Replica]) -> Mapping[Replica, EngineError]:
        """Does what it can for these replicas while they still generate. Returns those that it cannot reach."""

    @abstractmethod
    async def send(self, replica: Replica, version: int) -> None:
        """Loads the weights into a prepared replica, through its dialect. It is paused, and so is left.

        The calls for one round run concurrently. A replica that fails to pause gets none.
        """

    @abstractmethod
    async def close(self) -> None:
        """Releases the weights. It is also called after `open` has failed."""
