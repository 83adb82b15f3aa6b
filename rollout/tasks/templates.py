"""Makes a prompt from a task's fields. Not `str.format`: prompts are full of LaTeX and JSON."""

import json
import re

from rollout.errors import InputError, require, suggest
from rollout.records import Task
from rollout.tasks.prompts import field_name

_BRACES = re.compile(
    r"""
    (?P<command>\\[A-Za-z]{2,}) (?P<arguments>(?:\{[^{}]*\})+)
    | \{\{\{ (?P<braced>[^{}]+) \}\}\}
    | \{\{ (?P<escaped>[^{}]*) \}\}
    | \{ (?P<plain>[^\W\d][^{}]* | \ +[^\W\d][^{}]*) \}
    """,
    re.VERBOSE,
)
# Takes in {a.b}, {a[0]} and {a!r}, so that they are refused and not sent to the model as they are.
_MEANT_AS_FIELD = re.compile(r"[\w .\-\[\]]+(?:[!:][^\s\"']+)?")


def template_names(template: str) -> set[str]:
    return {field_name(name) for found in _BRACES.finditer(template) if (name := found["plain"] or found["braced"])}


def fill_template(template: str, task: Task) -> str:
    used = False

    def replace(found: re.Match[str]) -> str:
        nonlocal used
        if found["command"]:
            _check_latex(found["command"], found["arguments"], task)
            return found[0]
        if found["escaped"] is not None:
            return f"{{{found['escaped']}}}"
        written = found["plain"] or found["braced"]
        if field_name(written) not in task and not _MEANT_AS_FIELD.fullmatch(written):
            return found[0]
        used = True
        text = _field_text(task, written)
        return f"{{{text}}}" if found["braced"] else text

    prompt = _BRACES.sub(replace, template)
    if not used:
        raise InputError(f"the template uses no field; put one in single braces: {', '.join(task)}")
    return prompt


def _check_latex(command: str, arguments: str, task: Task) -> None:
    r"""Refuses a LaTeX argument that is also a field's name.

    Filling in \boxed{answer} would give the answer away, and not filling in \textbf{question} would lose it.
    """
    for name in arguments[1:-1].split("}{"):
        if field_name(name) in task:
            raise InputError(
                f"in the template's {command}{arguments}, {name!r} may be text or the field; "
                f"write {{{{{name}}}}} for the text, or {{{{{{{name}}}}}}} for the field's value in braces"
            )


def _field_text(task: Task, written: str) -> str:
    name = field_name(written)
    if name not in task:
        raise InputError(
            f"the template's {{{written}}} is no field. {suggest(name, task)} "
            f"For text in braces, write {{{{{written}}}}}"
        )
    value = task[name]
    require(value is not None, f"the template's field {name!r} is null; give it a value or remove the row")
    match value:
        case [{"role": _}, *_]:
            raise InputError(f"the template's field {name!r} holds chat messages; use a field of text, or no template")
        case bytes():
            raise InputError(f"the template's field {name!r} holds bytes; save it as text")
        case list() | dict():
            return json.dumps(value, ensure_ascii=False, default=str)
        case _:
            return str(value)
