"""What an agent holds during one episode. It records every token that the agent samples."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping

import msgspec

from rollout.client import Client
from rollout.lanes import Lane
from rollout.model import Messages, Prompt
from rollout.records import Completion, Row, Task, TokenIds
from rollout.sampling import Sampling, derive_seed

Score = float | Mapping[str, float]


class Session:
    def __init__(self, client: Client, sampling: Sampling, seed: int, lane: Lane) -> None:
        self.sampling = sampling
        self._client = client
        self._seed = seed
        self._lane = lane
        self._turns = 0
        self._rows: list[Row] = []

    @property
    def rows(self) -> tuple[Row, ...]:
        return tuple(self._rows)

    async def generate(self, prompt: Prompt, sampling: Sampling | None = None) -> Completion:
        """Samples a completion, and records it with its prompt as one training row."""
        sampling = sampling or self.sampling
        # A seed in `sampling` is mixed in, not used as it is: that would make a group's samples identical.
        seed = derive_seed(self._seed, self._turns, str(sampling.seed))
        self._turns += 1
        prompt_ids = await self._client.encode(prompt)
        completion = await self._client._generate(prompt_ids, msgspec.structs.replace(sampling, seed=seed), self._lane)
        self._rows.append(Row.from_turn(prompt_ids, completion, sampling.temperature))
        return completion


Agent = Callable[[Session, Task], Awaitable[Score | None]]


async def encode_task_prompt(session: Session, prompt: str | Messages, system: str | None) -> TokenIds:
    return await asyncio.to_thread(session._client._model.encode_task_prompt, prompt, system)
