"""Normalises agents' messages to the form that chat templates read."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from rollout.errors import InputError, require

Message = dict[str, Any]
# SDKs and frameworks add other keys to a message that they hand back, which must not make it another message.
KEPT_KEYS = ("name", "tool_call_id", "reasoning_content")


def read_messages(messages: Sequence[Any]) -> list[Message]:
    """Copies messages into the form that templates take: content is text, and a call's arguments are a mapping."""
    require(isinstance(messages, list | tuple) and messages, "messages must be a list with at least one message")
    return [_read_message(message, index) for index, message in enumerate(messages)]


def same_message(first: Message, second: Message) -> bool:
    """Whether `second` is `first` as an agent hands it back: maybe trimmed, or with other ids for its calls."""
    return first == second or (first["role"] == "assistant" and _comparable(first) == _comparable(second))


def _comparable(message: Message) -> tuple[Any, ...]:
    calls = [call["function"] for call in message.get("tool_calls", ())]
    return message["role"], message["content"].strip(), message.get("reasoning_content", "").strip(), calls


def _read_message(message: Any, index: int) -> Message:
    if not isinstance(message, dict) and hasattr(message, "model_dump"):
        message = message.model_dump()
    if not isinstance(message, dict | Mapping) or not isinstance(message.get("role"), str):
        raise InputError(f"message {index} needs a 'role' and a 'content'")
    content = message.get("content")
    read: Message = {
        "role": "system" if message["role"] == "developer" else message["role"],
        "content": content if isinstance(content, str) else _read_content(content, index),
    }
    if len(message) > 2 or content is None:
        read |= {key: message[key] for key in KEPT_KEYS if message.get(key) and isinstance(message[key], str)}
        if calls := message.get("tool_calls"):
            require(isinstance(calls, list | tuple), f"message {index}: tool_calls must be a list")
            read["tool_calls"] = [_read_call(call, index) for call in calls]
        require(content is not None or read["role"] == "assistant", f"message {index} has no 'content'")
    return read


def _read_content(content: Any, index: int) -> str:
    parts = content or ()
    require(
        isinstance(parts, list | tuple)
        and all(isinstance(part, Mapping) and isinstance(part.get("text"), str) for part in parts),
        f"message {index}: content must be text, or a list of text parts",
    )
    return "".join(part["text"] for part in parts)


def _read_call(call: Any, index: int) -> Message:
    function = call.get("function") if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise InputError(f"message {index}: each tool call needs a 'function' with a 'name'")
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments)
        except (ValueError, RecursionError):
            raise InputError(f"message {index}: the arguments of {function['name']} are not JSON") from None
    return {"id": call.get("id"), "type": "function", "function": {"name": function["name"], "arguments": arguments}}
