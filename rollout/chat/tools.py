"""Tools are typed Python functions, sync or async."""

import functools
import inspect
import json
import typing
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import msgspec

from rollout.errors import InputError, RolloutError, require, suggest
from rollout.threads import call_tool

Tool = Callable[..., Any]


def tool_schemas(tools: Sequence[Tool | Mapping[str, Any]] | None) -> list[dict[str, Any]] | None:
    """OpenAI's form, for functions and for schemas that have it already."""
    require(tools is None or isinstance(tools, list | tuple), "tools must be a list of functions or schemas")
    return [_schema(tool) for tool in tools] if tools else None


async def run_tool(tools: Sequence[Tool], call: Mapping[str, Any]) -> str:
    """What to tell the model. Its mistakes and the tool's exceptions are errors for it to read.

    A `RolloutError` is not its mistake, and fails the episode.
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


def _schema(tool: Any) -> dict[str, Any]:
    if isinstance(tool, Mapping):
        function = tool.get("function")
        require(
            isinstance(function, Mapping) and isinstance(function.get("name"), str),
            'a tool\'s schema must look like {"type": "function", "function": {"name": ...}}',
        )
        return dict(tool)
    require(inspect.isroutine(tool), f"a tool must be a function or a schema, not {tool!r:.60}")
    return _function_schema(tool)


@functools.lru_cache(maxsize=256)
def _function_schema(tool: Tool) -> dict[str, Any]:
    from transformers.utils import get_json_schema

    try:
        return dict(get_json_schema(tool))
    # Its errors share no base class.
    except Exception as error:
        raise InputError(
            f"tool {tool.__name__}: {error}. A tool needs type hints, and a docstring with an Args section"
        ) from None
