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
# Public sets of tools often have Python's names. Any other name says nothing about the type.
_ALIASES = {"str": "string", "int": "integer", "float": "number", "bool": "boolean", "list": "array", "dict": "object"}
_ALIASES |= {name: name for names in _TYPE_NAMES.values() for name in names} | {"tuple": "array"}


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
    return dict(_typed(dict(arguments), parameters, parameters))


def _typed(value: Any, schema: Any, root: Any) -> Any:
    choices = _choices(schema, root)
    value = _converted(value, {name for choice in choices for name in _types(choice)})
    if isinstance(value, list):
        items = {"anyOf": [choice.get("items") for choice in choices]}
        return [_typed(item, items, root) for item in value]
    if isinstance(value, dict):
        properties = [choice.get("properties") for choice in choices]
        return {
            key: _typed(item, {"anyOf": [_field(known, key) for known in properties]}, root)
            for key, item in value.items()
        }
    return value


def _converted(value: Any, types: set[str]) -> Any:
    if not isinstance(value, str):
        # A float's own spelling is lost: 1.10 would become "1.1".
        return str(value) if type(value) is int and types - {"null"} == {"string"} else _whole(value, types)
    if types == {"string"} or (not isinstance(value, BareText) and ("string" in types or not types)):
        return value
    try:
        literal = _whole(read_literal(value), types)
    except ValueError:
        return value
    return literal if not isinstance(literal, str) and (not types or types & _TYPE_NAMES[type(literal)]) else value


def _whole(value: Any, types: set[str]) -> Any:
    is_whole = type(value) is float and value.is_integer()
    return int(value) if is_whole and "integer" in types and "number" not in types else value


def _choices(schema: Any, root: Any, depth: int = 0) -> list[Mapping[str, Any]]:
    """A schema, and all those that it combines or refers to."""
    if not isinstance(schema, Mapping) or depth > 8:
        return []
    others = [other for key in ("anyOf", "oneOf", "allOf") for other in schema.get(key) or ()]
    if isinstance(reference := schema.get("$ref"), str):
        section, _, name = reference.removeprefix("#/").partition("/")
        others.append(_field(_field(root, section), name))
    return [schema, *(choice for other in others for choice in _choices(other, root, depth + 1))]


def _types(schema: Mapping[str, Any]) -> set[str]:
    """The JSON types that a schema itself allows, or none if it does not say."""
    declared = schema.get("type")
    names = (str(name).lower() for name in (declared if isinstance(declared, list) else [declared]))
    types = {_ALIASES[name] for name in names if name in _ALIASES}
    for value in [] if types else schema.get("enum") or []:
        types |= _TYPE_NAMES.get(type(value), set())
    return types | {"null"} if types and schema.get("nullable") else types


def _field(holder: Any, key: str) -> Any:
    return holder.get(key) if isinstance(holder, Mapping) else None
