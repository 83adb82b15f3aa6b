"""Writes a config with every key and its help, which comes from the docstring of the class that the key sets."""

import inspect
import re
import textwrap
from collections.abc import Mapping
from typing import Any

import msgspec
import tomli_w

from rollout import Client, Stream
from rollout_cli.config.files import FIELDS

LINE_WIDTH = 110
# Sections that pass their keys on to a class that documents them.
DOCUMENTED_BY: dict[str, type] = {"stream": Stream, "client": Client}
_ENTRY = re.compile(r"^    (\w+): (.*(?:\n        .*)*)", re.MULTILINE)


def commented_config(values: Mapping[str, Any]) -> str:
    """Renders a config as TOML with help comments. Unset keys are commented out, with their defaults."""
    sections: dict[str, list[str]] = {"": []}
    for key, (_, field) in FIELDS.items():
        section, _, name = key.rpartition(".")
        # An evaluation's sampling follows training's, wherever it is not set.
        default = None if section == "eval_sampling" or field.default is msgspec.NODEFAULT else field.default
        lines = textwrap.wrap(help_for(key), LINE_WIDTH, initial_indent="## ", subsequent_indent="## ")
        lines.append(_assignment(name, values[key]) if key in values else f"# {_assignment(name, default)}")
        sections.setdefault(section, []).append("\n".join(lines))
    blocks = ((f"[{section}]\n" if section else "") + "\n".join(entries) for section, entries in sections.items())
    return "\n\n".join(blocks)


def help_for(key: str) -> str:
    section, _, name = key.rpartition(".")
    for owner in (FIELDS[key][0], DOCUMENTED_BY.get(section)):
        if text := dict(_ENTRY.findall(inspect.getdoc(owner) or "")).get(name):
            return " ".join(text.split()) + (" By default, as in [sampling]." if section == "eval_sampling" else "")
    return ""


def _assignment(name: str, value: Any) -> str:
    return f"{name} =" if value is None else f"{name} = {_inline(value)}"


def _inline(value: Any) -> str:
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{_inline(key)} = {_inline(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_inline, value))}]"
    return tomli_w.dumps({"x": value}).removeprefix("x = ").strip()
