"""What a task must hold: a prompt, under a usual name or a given one."""

from collections.abc import Mapping

from rollout.errors import InputError, suggest
from rollout.model import Messages
from rollout.records import Task

PROMPT_FIELDS = ("prompt", "messages", "question", "problem")


def find_prompt(task: Task, field: str | None = None) -> str | Messages:
    if field is None:
        field = next((name for name in PROMPT_FIELDS if task.get(name) is not None), None)
        if field is None:
            raise InputError(
                f"no prompt: none of {', '.join(PROMPT_FIELDS)} is set. "
                f"Name the prompt field, one of: {', '.join(map(str, task))}"
            )
    elif field not in task:
        raise InputError(f"no field {field!r}. {suggest(field, map(str, task))}")
    prompt = task[field]
    if isinstance(prompt, str):
        if not prompt.strip():
            raise InputError(f"field {field!r} is empty")
        return prompt
    # pandas hands lists over as numpy arrays.
    if hasattr(prompt, "tolist"):
        prompt = prompt.tolist()
    if not isinstance(prompt, list | tuple) or not prompt:
        raise InputError(f"field {field!r} must be text or a list of chat messages, not {prompt!r:.60}")
    for index, message in enumerate(prompt):
        if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
            raise InputError(f"field {field!r}: message {index} needs a 'role' and a 'content'")
        if message.get("content") is None and not message.get("tool_calls"):
            raise InputError(f"field {field!r}: message {index} has no 'content'")
    # Parquet gives each message the keys of all the others, as nulls that a template would act on.
    return [{key: value for key, value in message.items() if value is not None} for message in prompt]
