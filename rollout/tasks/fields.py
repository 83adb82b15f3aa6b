"""Normalizes a row into a task, whichever tool saved it."""

from typing import Any

from rollout.chat.messages import refuse_media
from rollout.errors import InputError
from rollout.tasks.formats.rows import check_nesting
from rollout.tasks.prompts import PROMPT_FIELDS, field_names, stored_messages


def as_task(row: object) -> dict[str, Any]:
    if not isinstance(row, dict):
        raise InputError(f'a task is an object like {{"prompt": ...}}, not {row!r:.60}')
    task = dict(zip(field_names(tuple(row)), row.values(), strict=True))
    for name in PROMPT_FIELDS:
        if isinstance(text := task.get(name), str) and (messages := stored_messages(text, name)):
            check_nesting(messages, f"field {name!r}")
            task[name] = messages
        if isinstance(prompt := task.get(name), list):
            for index, message in enumerate(prompt):
                if isinstance(message, dict) and "role" in message:
                    refuse_media(message, f"field {name!r}: message {index}")
    # Where verl's preprocessing puts the answer.
    reward_model = task.get("reward_model")
    if isinstance(reward_model, dict) and "ground_truth" in reward_model and task.get("answer") is None:
        task["answer"] = reward_model["ground_truth"]
    return task
