"""What the client needs to know about a kind of engine."""

from abc import ABC, abstractmethod
from typing import Literal, NamedTuple, Self

from rollout.replies import Reply
from rollout.sampling import Sampling
from rollout.transport import Link


class Preferences(NamedTuple):
    """How the user wants replies, where an engine offers a choice."""

    encoding: Literal["packed", "pairs"]
    engine_text: bool
    flush_tokens: int | None


class Request(NamedTuple):
    """One try. `max_tokens` and `seed` stand in for those of `sampling`, since a try may continue another."""

    id: str
    token_ids: list[int]
    sampling: Sampling
    max_tokens: int
    seed: int | None


class Dialect(ABC):
    """The wire format and the control routes of one running engine."""

    route: str
    model: str
    context_length: int | None
    # What the engine called its weights when the dialect was opened.
    version_label: str | None

    @classmethod
    @abstractmethod
    async def open(cls, link: Link, preferences: Preferences) -> Self:
        """Finds out what the engine offers, and changes nothing on it."""

    @abstractmethod
    def encode(self, request: Request) -> bytes:
        """The body to post to `route`."""

    @abstractmethod
    def parse(self, body: bytes, width: int) -> Reply: ...

    @abstractmethod
    async def abort(self, request_id: str) -> None: ...

    @abstractmethod
    async def pause(self) -> None:
        """Stops generation. Running requests end as aborted, with their tokens so far."""

    @abstractmethod
    async def load_weights(self, path: str, version: int) -> None:
        """While paused: loads the weights, clears the prefix cache and sets the version."""

    @abstractmethod
    async def resume(self) -> None: ...
