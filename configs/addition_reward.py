"""The quickstart's reward."""

from rollout import Completion, Task, rewards


def right_and_finished(task: Task, completion: Completion) -> dict[str, float]:
    """0.5 for the right last number, and 0.5 more if the reply also ended by itself."""
    right = rewards.last_number(task, completion)
    return {"right": 0.5 * right, "finished": 0.5 * right * (completion.finish_reason == "stop")}
