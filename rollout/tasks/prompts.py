"""Finds and validates a task's prompt, in a default field or a named one, and its tools."""

import ast
import json
import logging
import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from rollout.chat.arguments import read_literal
from rollout.chat.messages import as_list, is_missing, prompt_messages, refuse_media
from rollout.chat.tools import tool_schemas
from rollout.errors import InputError, suggest
from rollout.model import Messages
from rollout.records import Task

PROMPT_FIELDS = ("prompt", "messages", "question", "problem")
MEDIA_FIELDS = ("image", "images", "audio", "audios", "video", "videos")

_MEDIA_NAME = re.compile(
    r"data:(image|audio|video)/|\.(png|jpe?g|gif|webp|bmp|tiff?|wav|mp3|flac|ogg|mp4|mov|avi)\b", re.I
)
_OPENS_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](?:role|content|name|tool_calls|function_call)["']\s*:""")
_OPENS_SCHEMAS = re.compile(r"\s*\[\s*\{")
_TAKES_NULL = ("default", "const")
_ROLE_KEY = re.compile(r"""["']role["']\s*:""")

log = logging.getLogger(__name__)


def field_name(written: str) -> str:
    """Normalizes a column's name into a task's key."""
    return written.strip().lower()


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


def find_prompt(task: Task, field: str | None = None) -> str | Messages:
    for name in MEDIA_FIELDS:
        if name in task and _holds_media(task[name]):
            raise InputError(
                f"field {name!r} holds {name.rstrip('s')} data, but only text can be trained on: "
                "remove the field, or rename it if the model is not meant to see it"
            )
    if field is None:
        field = next((name for name in PROMPT_FIELDS if task.get(name) is not None), None)
        if field is None:
            raise InputError(
                f"no prompt: none of {', '.join(PROMPT_FIELDS)} is set. "
                f"Name the prompt field, one of: {', '.join(map(str, task))}"
            )
    elif field not in task:
        if field_name(field) not in task:
            raise InputError(f"no field {field!r}. {suggest(field, map(str, task))}")
        field = field_name(field)
    prompt = task[field]
    if isinstance(prompt, str):
        if not prompt.strip():
            raise InputError(f"field {field!r} is empty")
        if not (messages := stored_messages(prompt, field)):
            return prompt
        prompt = messages
    prompt = as_list(prompt)
    if not isinstance(prompt, list | tuple) or not prompt:
        raise InputError(f"field {field!r} must be text or a list of chat messages, not {prompt!r:.60}")
    for index, message in enumerate(prompt):
        if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
            raise InputError(f"field {field!r}: message {index} needs a 'role' and a 'content'")
        refuse_media(message, f"field {field!r}: message {index}")
        if all(message.get(key) is None for key in ("content", "tool_calls", "reasoning_content")):
            raise InputError(f"field {field!r}: message {index} has no 'content'")
    # Parquet gives each message the keys of all the others, as nulls that a template would act on.
    return [{key: value for key, value in message.items() if value is not None} for message in prompt]


def task_messages(task: Task, *, prompt_field: str | None = None, system: str | None = None) -> list[dict[str, Any]]:
    """A task's prompt as a new list of chat messages. `system` is added unless the prompt has a system message."""
    return prompt_messages(find_prompt(task, prompt_field), system)


def task_tools(task: Task) -> list[dict[str, Any]]:
    """The schemas in a task's `tools`, in OpenAI's format. They may be JSON text, or bare functions."""
    tools = as_list(task.get("tools"))
    if isinstance(tools, str) and _OPENS_SCHEMAS.match(tools):
        try:
            tools = read_literal(tools)
        except ValueError:
            raise InputError("field 'tools' looks like a list of schemas, but is not valid JSON") from None
    if is_missing(tools) or not tools or (isinstance(tools, str) and tools.strip() in ("", "[]")):
        return []
    tools = _without_nulls(tools)
    if not (isinstance(tools, list) and all(map(_is_schema, tools))):
        _warn_that_tools_are_data()
        return []
    schemas = [{"type": "function", **tool} if "function" in tool else _with_function(tool) for tool in tools]
    return tool_schemas(schemas) or []


def stored_messages(text: str, field: str) -> list[Any] | None:
    """Parses text that is a serialized list of chat messages. Returns None for any other text."""
    if not _OPENS_MESSAGES.match(text) or not _ROLE_KEY.search(text):
        return None
    if field != "messages" and not text.rstrip().endswith("]"):
        return None
    # pandas writes lists to CSV as Python literals.
    for parse in (json.loads, ast.literal_eval):
        try:
            value = parse(text.strip())
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
        if not isinstance(value, list):
            return None
        # A list of people with roles is data that the model is to read.
        return value if all(isinstance(item, dict) for item in value) and _is_message(value[0]) else None
    if field != "messages" and not re.search(r"\}\s*\]\s*$", text):
        return None
    raise InputError(
        f"field {field!r} looks like chat messages, but is not valid JSON; "
        "save it with json.dumps, or put it in a user message if it is text"
    )


def _is_message(item: Mapping[str, Any]) -> bool:
    return "role" in item and ("content" in item or "tool_calls" in item)


def _holds_media(value: Any) -> bool:
    """Other text in such a field is ordinary data, such as the name of a container's image."""
    if isinstance(value, list | tuple) or getattr(value, "dtype", None) == "object":
        return any(map(_holds_media, value))
    if isinstance(value, Mapping):
        return any(map(_holds_media, value.values()))
    return bool(_MEDIA_NAME.search(value)) if isinstance(value, str) else not isinstance(value, int | float | None)


def _is_schema(tool: Any) -> bool:
    if not isinstance(tool, Mapping):
        return False
    return "function" in tool or ("name" in tool and bool(tool.keys() & {"parameters", "input_schema", "description"}))


def _without_nulls(value: Any) -> Any:
    """Parquet gives each schema the keys of all the others, as nulls that the model would see as parameters."""
    if isinstance(value, Mapping):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None or key in _TAKES_NULL}
    value = as_list(value)
    return list(map(_without_nulls, value)) if isinstance(value, list | tuple) else value


def _with_function(schema: Mapping[str, Any]) -> dict[str, Any]:
    function = {"parameters" if key == "input_schema" else key: value for key, value in schema.items() if key != "type"}
    return {"type": "function", "function": function}


@lru_cache
def _warn_that_tools_are_data() -> None:
    log.warning("A task's field 'tools' is not a list of schemas, so the model does not see it")
