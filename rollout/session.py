"""What an agent holds during one episode. It records every token that the agent samples."""

import contextlib
import dataclasses
import time
import traceback
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec

from rollout.chat.history import Exchange, TextPrefix, build_prompt
from rollout.chat.messages import Message, read_messages
from rollout.chat.tool_calls import as_message, parse_reply
from rollout.chat.tools import Tool, tool_schemas
from rollout.client import Client
from rollout.errors import ContextFullError, EngineError, InputError, RefusedError, RolloutError, require
from rollout.lanes import Lane
from rollout.model import Messages, Prompt, task_messages
from rollout.records import Completion, Row, Task, TokenIds
from rollout.rewards.groups import Gathering, PerGroup
from rollout.rewards.values import Reward, Score, finite, read_score
from rollout.sampling import Sampling, derive_seed
from rollout.threads import off_loop


class Reply(NamedTuple):
    """A chat turn. `fault` says what is wrong with a tool call that could not be read."""

    message: Message
    completion: Completion
    prompt_tokens: int
    fault: str | None


class _Turn(NamedTuple):
    row: int
    # Among the turns of that row.
    place: int
    result: object


class Session:
    """The client makes one for each episode.

    Attributes:
        sampling: What turns are sampled with, unless they bring their own.
        stop_reason: Why the episode ended, for its record. Agents may set it.
    """

    def __init__(
        self, client: Client, sampling: Sampling, seed: int, lane: Lane, group: Gathering, sample: int
    ) -> None:
        self.sampling = sampling
        self.stop_reason: str | None = None
        self._client = client
        self._seed = seed
        self._lane = lane
        self._group = group
        self._sample = sample
        self._requests = 0
        self._rows: list[Row] = []
        self._turns: list[_Turn] = []
        self._exchanges: list[Exchange] = []
        self._messages: list[Message] = []
        self._tools: Sequence[Mapping[str, Any]] = ()
        self._started = time.monotonic()
        self._seconds = dict.fromkeys(("queue", "engine", "tools", "reward"), 0.0)
        self._key: str | None = None
        self._ended = False
        # An engine's failure that the agent may have swallowed. Its low reward would not be the model's doing.
        self._hidden_failure: str | None = None
        # Whether an agent behind the endpoint hung up on its latest request.
        self._was_abandoned = False

    @property
    def rows(self) -> tuple[Row, ...]:
        return tuple(self._rows)

    @property
    def messages(self) -> list[Message]:
        """The conversation of the latest turn, with its reply. A turn that was given text or ids has none."""
        return list(self._messages)

    @property
    def base_url(self) -> str:
        """Where an OpenAI client reaches `chat`, with `api_key`, while this episode runs."""
        return self._client._recorder.url

    @property
    def api_key(self) -> str:
        self._require_running()
        self._key = self._key or self._client._recorder.admit(self)
        return self._key

    async def generate(self, prompt: Prompt, sampling: Sampling | None = None) -> Completion:
        """Samples a completion and records it. A prompt that starts with all of a row's ids extends that row."""
        sampling = self._next_sampling(sampling)
        prompt_ids = await self._client.encode(prompt)
        completion = await self._sample_from(prompt_ids, sampling)
        self._record(prompt_ids, completion, sampling.temperature, completion)
        if isinstance(prompt, list | tuple) and isinstance(prompt[0], Mapping):
            self._note_reply(prompt, completion)
        else:
            self._messages, self._tools = [], ()
        return completion

    async def chat(
        self,
        messages: Messages,
        tools: Sequence[Tool | Mapping[str, Any]] | None = None,
        sampling: Sampling | None = None,
    ) -> Message:
        """The model's next message, in OpenAI's shape. Pass the whole conversation each time.

        Raises `ContextFullError` when that leaves no room for a reply.
        """
        return (await self._chat(messages, tools, sampling)).message

    def reward_turn(self, reward: float, turn: Message | Completion | None = None) -> None:
        """Adds to the episode's reward, at the turn that returned `turn`. By default, that is the latest."""
        value = finite(reward, "a turn's reward")
        found = next((known for known in reversed(self._turns) if turn is None or known.result is turn), None)
        if found is None:
            raise InputError("there is no such turn: pass what chat or generate returned in this episode")
        rewards = list(self._rows[found.row].turn_rewards)
        rewards[found.place] = (rewards[found.place] or 0) + value
        self._rows[found.row] = dataclasses.replace(self._rows[found.row], turn_rewards=tuple(rewards))

    async def score(self, reward: Reward, task: Task, completion: Completion) -> Score:
        """Runs a reward of any kind without blocking. One for groups waits for the group's other episodes."""
        if waits := isinstance(reward, PerGroup):
            self._lane.start_waiting()
        try:
            with self._timed("reward"):
                score = await self._group.call(reward, task, completion, self._sample)
        finally:
            if waits:
                self._lane.stop_waiting()
        total, parts = read_score(score)
        return parts or total

    async def _chat(
        self,
        messages: Messages,
        tools: Sequence[Tool | Mapping[str, Any]] | None,
        sampling: Sampling | None,
        reads_calls: bool = True,
    ) -> Reply:
        sampling, number, model = self._next_sampling(sampling), self._requests, self._client._model
        given, earlier, rows = read_messages(messages), list(self._exchanges), [row.token_ids for row in self._rows]
        schemas = await off_loop(tool_schemas, tools) if tools is not None else None
        prompt = await off_loop(build_prompt, model, given, schemas, earlier, rows)
        completion = await self._sample_from(prompt.token_ids, sampling)
        callable_tools = schemas if reads_calls else None
        parsed = await off_loop(
            parse_reply, model.tokenizer, model.template, prompt.text, completion, callable_tools, sampling.stop
        )
        message = as_message(parsed, number)
        row = self._record(prompt.token_ids, completion, sampling.temperature, message)
        conversation = [*prompt.messages, *read_messages([message])]
        self._messages, self._tools = conversation, schemas or ()
        end = len(self._rows[row].token_ids)
        self._exchanges.append(Exchange(conversation, TextPrefix.of(prompt.text), completion, row, end))
        return Reply(message, completion, len(prompt.token_ids), parsed.fault)

    def _next_sampling(self, sampling: Sampling | None) -> Sampling:
        self._require_running()
        sampling = sampling or self.sampling
        require(isinstance(sampling, Sampling), f"sampling must be a Sampling, not {sampling!r:.60}")
        # A seed in `sampling` is mixed in, not used as it is: that would make a group's samples identical.
        seed = derive_seed(self._seed, self._requests, str(sampling.seed))
        self._requests += 1
        return msgspec.structs.replace(sampling, seed=seed)

    async def _sample_from(self, prompt_ids: TokenIds, sampling: Sampling) -> Completion:
        queued = self._lane.seconds_queued
        try:
            with self._timed("engine"):
                completion = await self._client._generate(prompt_ids, sampling, self._lane)
        except ContextFullError:
            self.stop_reason = "context"
            raise
        except (EngineError, RefusedError):
            self._hidden_failure = traceback.format_exc()
            raise
        finally:
            queued = self._lane.seconds_queued - queued
            self._seconds["queue"] += queued
            self._seconds["engine"] -= queued
        self._was_abandoned = False
        if self.stop_reason == "context":
            self.stop_reason = None
        return completion

    def _record(self, prompt_ids: TokenIds, completion: Completion, temperature: float, result: object) -> int:
        for index in reversed(range(len(self._rows))):
            if self._rows[index].leads_to(prompt_ids, temperature):
                self._rows[index] = self._rows[index].extended(prompt_ids, completion, len(self._turns))
                break
        else:
            index = len(self._rows)
            self._rows.append(Row.from_turn(prompt_ids, completion, temperature, len(self._turns)))
        self._turns.append(_Turn(index, len(self._rows[index].turn_ends) - 1, result))
        return index

    @contextlib.contextmanager
    def _timed(self, phase: str) -> Iterator[None]:
        start = time.monotonic()
        try:
            yield
        finally:
            self._seconds[phase] += time.monotonic() - start

    def _time_spent(self) -> dict[str, float]:
        """The rest is the agent's own. Turns that run at once each count in full."""
        return self._seconds | {"agent": max(0, time.monotonic() - self._started - sum(self._seconds.values()))}

    def _note_reply(self, messages: Sequence[Any], completion: Completion) -> None:
        self._messages = [*map(dict, messages), {"role": "assistant", "content": completion.text}]
        self._tools = ()

    def _failure(self) -> str | None:
        abandoned = "the agent hung up on its last request before the reply came: give its HTTP client a longer timeout"
        return self._hidden_failure or (abandoned if self._was_abandoned else None)

    def _require_running(self) -> None:
        if self._ended:
            raise RolloutError("this session's episode has ended")

    def _end(self) -> None:
        self._ended = True
        self._group.leave()
        if self._key:
            self._client._recorder.dismiss(self._key)


Agent = Callable[[Session, Task], Awaitable[Score | None]]


async def answer_task(session: Session, prompt: str | Messages, system: str | None) -> Completion:
    completion = await session.generate(await off_loop(session._client._model.encode_task_prompt, prompt, system))
    session._note_reply(task_messages(prompt, system), completion)
    return completion
