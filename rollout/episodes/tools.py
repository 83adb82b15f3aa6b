"""Runs the tool that a model called."""

import inspect
import json
import typing
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from rollout.chat.tools import Tool
from rollout.errors import RolloutError, suggest
from rollout.threads import call_tool


async def run_tool(tools: Sequence[Tool], call: Mapping[str, Any]) -> str:
    """Runs one call and returns its result as text. A bad call or a tool's exception gives an error message.

    A `RolloutError` is not the model's mistake, and fails the episode.
    """
    name, by_name = call["function"]["name"], {tool.__name__: tool for tool in tools}
    if name not in by_name:
        return f"Error: there is no tool {name!r}. {suggest(name, by_name)}"
    try:
        result = await call_tool(by_name[name], **_typed(by_name[name], call["function"]["arguments"]))
    except RolloutError:
        raise
    except (Exception, SystemExit) as error:
        return f"Error: {type(error).__name__}: {error}"
    return result if isinstance(result, str) else json.dumps(result, ensure_ascii=False, default=str)


def _typed(tool: Tool, arguments: str) -> dict[str, Any]:
    given, hints = json.loads(arguments), typing.get_type_hints(tool)
    inspect.signature(tool).bind(**given)
    typed = {}
    for name, value in given.items():
        try:
            typed[name] = msgspec.convert(value, hints.get(name, Any), strict=False)
        except msgspec.ValidationError as error:
            raise TypeError(f"argument {name!r}: {error}") from None
        # A type that msgspec cannot check.
        except TypeError:
            typed[name] = value
    return typed
