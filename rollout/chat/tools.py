"""JSON schemas for tools, which are typed Python functions."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from rollout.errors import InputError, require

Tool = Callable[..., Any]
Schemas = list[dict[str, Any]] | None


def tool_schemas(tools: Sequence[Tool | Mapping[str, Any]] | None) -> Schemas:
    """Converts functions to tool schemas in OpenAI's format. Schemas in that format pass through."""
    require(tools is None or isinstance(tools, list | tuple), "tools must be a list of functions or schemas")
    return [_schema(tool) for tool in tools] if tools else None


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
