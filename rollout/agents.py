"""Ready agents."""

from collections.abc import Awaitable, Callable

from rollout.errors import require
from rollout.records import Completion, Task
from rollout.reward_values import read_score
from rollout.session import Agent, Score, Session, encode_task_prompt
from rollout.tasks import find_prompt
from rollout.threads import call_user_function

Reward = Callable[[Task, Completion], Score | Awaitable[Score]]


def single_turn(reward: Reward | None, *, prompt_field: str | None = None, system: str | None = None) -> Agent:
    """An agent that answers a task's prompt once, and scores it with `reward(task, completion)`.

    `reward` may be sync, and then runs in a thread, or async. With None, episodes have no reward.
    `system` is the system message for prompts that do not bring their own.
    """
    require(reward is None or callable(reward), f"reward must be a function or None, not {reward!r}")

    async def agent(session: Session, task: Task) -> Score | None:
        prompt_ids = await encode_task_prompt(session, find_prompt(task, prompt_field), system)
        completion = await session.generate(prompt_ids)
        if reward is None:
            return None
        total, parts = read_score(await call_user_function(reward, task, completion))
        return parts or total

    return agent
