"""The two-turn agent of the `recall` config."""

import re

from rollout import Session, Task


async def agent(session: Session, task: Task) -> dict[str, float]:
    """Tells the model a number, and asks for it a turn later. Half of the reward is for saying nothing else."""
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": f"My {task['thing']} number is {task['number']}."},
    ]
    messages.append(await session.chat(messages))
    messages.append({"role": "user", "content": f"What is my {task['thing']} number?"})
    answer = (await session.chat(messages))["content"]
    right = re.findall(r"\d+", answer) == [str(task["number"])]
    return {"right": 0.5 * right, "finished": 0.5 * (right and session.rows[-1].finish_reason == "stop")}
