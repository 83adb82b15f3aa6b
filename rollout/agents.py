"""Ready agents."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import msgspec

from rollout.chat.messages import read_messages
from rollout.chat.tools import Tool, run_tool
from rollout.errors import ContextFullError, RolloutError, require
from rollout.model import task_messages
from rollout.records import Completion, Conversation, Task
from rollout.rewards.values import Reward, Score
from rollout.session import Agent, Session, answer_task
from rollout.tasks import find_prompt


def single_turn(reward: Reward | None, *, prompt_field: str | None = None, system: str | None = None) -> Agent:
    """An agent that answers a task's prompt once, and scores it with `reward(task, completion)`.

    `reward` may be sync, and then runs in a thread, or async. With None, episodes have no reward.
    `system` is the system message for prompts that do not bring their own.
    """
    _require_reward(reward)

    async def agent(session: Session, task: Task) -> Score | None:
        completion = await answer_task(session, find_prompt(task, prompt_field), system)
        return await session.score(reward, task, completion) if reward else None

    return agent


def tool_loop(
    reward: Reward | None,
    tools: Sequence[Tool] | Callable[[Task], Sequence[Tool]],
    *,
    max_turns: int = 10,
    max_tokens: int | None = None,
    max_seconds: float | None = None,
    prompt_field: str | None = None,
    system: str | None = None,
) -> Agent:
    """An agent that runs the model's tool calls until it answers without one, or meets a limit.

    `tools` are functions, or a function that makes them for a task. `max_tokens` counts sampled tokens over all
    turns. `reward` gets a `Conversation`, whatever the episode's stop reason: "answered", "length" (a reply was
    cut), "max_turns", "max_tokens", "max_seconds" or "context".
    """
    _require_reward(reward)
    for name, limit in (("max_turns", max_turns), ("max_tokens", max_tokens), ("max_seconds", max_seconds)):
        require(limit is None or limit > 0, f"{name} must be above 0, not {limit}")

    async def play(session: Session, messages: list[Any], own_tools: Sequence[Tool], turns: list[Completion]) -> str:
        tokens_left = max_tokens or math.inf
        while True:
            budget = int(min(session.sampling.max_tokens, tokens_left))
            reply = await session._chat(
                messages, own_tools, msgspec.structs.replace(session.sampling, max_tokens=budget)
            )
            messages.append(reply.message)
            turns.append(reply.completion)
            tokens_left -= len(reply.completion.token_ids)
            calls = reply.message.get("tool_calls", ())
            if reply.completion.finish_reason == "length":
                if not tokens_left:
                    return "max_tokens"
                return "length" if len(reply.completion.token_ids) == budget else "context"
            if not (calls or reply.fault):
                return "answered"
            if not tokens_left or len(turns) == max_turns:
                return "max_turns" if tokens_left else "max_tokens"
            if reply.fault:
                # Not as a tool's result, which some templates accept only after a call.
                messages.append({"role": "user", "content": f"Error: the tool call is malformed: {reply.fault}"})
            for call in calls:
                with session._timed("tools"):
                    result = await run_tool(own_tools, call)
                messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})

    async def agent(session: Session, task: Task) -> Score | None:
        messages = task_messages(find_prompt(task, prompt_field), system)
        prompt_messages = len(messages)
        turns: list[Completion] = []
        try:
            async with session._lane.deadline(max_seconds or math.inf) as deadline:
                session.stop_reason = await play(session, messages, tools(task) if callable(tools) else tools, turns)
        except ContextFullError:
            if not turns:
                raise
        except TimeoutError:
            if not deadline.expired():
                raise
            session.stop_reason = "max_seconds"
            if not turns:
                raise RolloutError(f"the first reply took over max_seconds, {max_seconds:g}") from None
        conversation = Conversation.ending_in(
            turns[-1], read_messages(messages), prompt_messages, str(session.stop_reason)
        )
        return await session.score(reward, task, conversation) if reward else None

    return agent


def _require_reward(reward: object) -> None:
    require(reward is None or callable(reward), f"reward must be a function or None, not {reward!r}")
