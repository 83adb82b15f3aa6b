"""Gives a call's arguments the types of its tool's schema. The XML formats write every value as bare text."""

import ast
import json
from collections.abc import Mapping
from typing import Any

from rollout.chat.tools import Schemas

_TYPE_NAMES = {
    str: {"string"},
    int: {"integer", "number"},
    float: {"number"},
    bool: {"boolean"},
    list: {"array"},
    dict: {"object"},
    type(None): {"null"},
}


class BareText(str):
    """A value that its format does not quote, so that only the schema can say whether it is a string."""


def read_literal(text: str) -> Any:
    """A value in JSON, or as Python prints it. Raises `ValueError` for any other text."""
    try:
        try:
            value = json.loads(text)
        except ValueError:
            value = ast.literal_eval(text.strip())
        # Tuples become lists. What JSON cannot hold, such as NaN or a set, is refused.
        return json.loads(json.dumps(value, allow_nan=False))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        raise ValueError(f"{text!r:.60} is not a value") from None


def typed_arguments(name: str, arguments: Mapping[str, Any], tools: Schemas) -> dict[str, Any]:
    """Converts what can be converted. Any other value stays as it is, for the tool to refuse."""
    function = next((tool["function"] for tool in tools or () if tool["function"]["name"] == name), None)
    parameters = _field(function, "parameters")
    properties = _field(parameters, "properties")
    return {key: _typed(value, _types(_field(properties, key), parameters)) for key, value in arguments.items()}


def _typed(value: Any, types: set[str]) -> Any:
    if not isinstance(value, str):
        return str(value) if type(value) in (int, float) and types - {"null"} == {"string"} else value
    if types == {"string"} or (not isinstance(value, BareText) and ("string" in types or not types)):
        return value
    try:
        literal = read_literal(value)
    except ValueError:
        return value
    if type(literal) is float and literal.is_integer() and "integer" in types and "number" not in types:
        return int(literal)
    return literal if not isinstance(literal, str) and (not types or types & _TYPE_NAMES[type(literal)]) else value


def _types(schema: Any, root: Any, depth: int = 0) -> set[str]:
    """The JSON types that a schema allows, or none if it does not say."""
    if not isinstance(schema, Mapping) or depth > 8:
        return set()
    declared = schema.get("type")
    types = {str(name) for name in (declared if isinstance(declared, list) else [declared])} - {"None", "any"}
    for value in [] if types else schema.get("enum") or []:
        types |= _TYPE_NAMES.get(type(value), set())
    choices = [choice for key in ("anyOf", "oneOf", "allOf") for choice in schema.get(key) or ()]
    if isinstance(reference := schema.get("$ref"), str):
        section, _, name = reference.removeprefix("#/").partition("/")
        choices.append(_field(_field(root, section), name))
    types = types.union(*(_types(choice, root, depth + 1) for choice in choices))
    return types | {"null"} if types and schema.get("nullable") else types


def _field(holder: Any, key: str) -> Any:
    return holder.get(key) if isinstance(holder, Mapping) else None
