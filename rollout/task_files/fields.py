"""Gives a row the same fields, whichever tool saved it."""

from functools import lru_cache
from typing import Any

from rollout.errors import InputError
from rollout.task_files.rows import check_nesting
from rollout.tasks import PROMPT_FIELDS, field_name, stored_messages


def as_task(row: object) -> dict[str, Any]:
    if not isinstance(row, dict):
        raise InputError(f'a task is an object like {{"prompt": ...}}, not {row!r:.60}')
    task = dict(zip(field_names(tuple(row)), row.values(), strict=True))
    for name in PROMPT_FIELDS:
        if isinstance(text := task.get(name), str) and (messages := stored_messages(text, name)):
            check_nesting(messages, f"field {name!r}")
            task[name] = messages
    # Where verl's preprocessing puts the answer.
    known = task.get("reward_model")
    if isinstance(known, dict) and "ground_truth" in known and task.get("answer") is None:
        task["answer"] = known["ground_truth"]
    return task


# Cached also so that a million rows share one copy of each name.
@lru_cache(maxsize=256)
def field_names(written: tuple[str, ...]) -> tuple[str, ...]:
    spellings: dict[str, str] = {}
    for spelling in written:
        name = field_name(spelling)
        if name in spellings:
            raise InputError(
                f"two columns are named {name!r}: {spellings[name]!r} and {spelling!r}; "
                "rename one, as letter case does not count"
            )
        spellings[name] = spelling
    return tuple(spellings)
