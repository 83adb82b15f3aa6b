"""The ways that models write tool calls. Each reader raises `ValueError`, for the model to read, if one is malformed.

A value is read to its own end, so an argument may spell the tags around it. A call's last tag may be missing at the
end of a reply that was not cut off, where it was the stop string.
"""

import functools
import json
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from rollout.chat.arguments import BareText, read_literal

_NEVER = "(?!)"
# Its quote counts as the last one only before another argument, another call or the end of the list.
_UNESCAPED_TEXT = r"""(['"])(.*?)\1(?=,\s*[\w-]+=|\)\s*(?:,\s*[\w.-]+\(|\](?:<|\Z)))"""


class Call(NamedTuple):
    name: str
    arguments: dict[str, Any]


class _Cursor:
    def __init__(self, text: str, has_ended: bool) -> None:
        self.text, self.position = text, 0
        self.end = r"\Z" if has_ended else _NEVER

    def take(self, pattern: str) -> re.Match[str] | None:
        """Moves past any space and `pattern`, if that comes next."""
        if match := _after_space(pattern).match(self.text, self.position):
            self.position = match.end()
        return match

    def expect(self, pattern: str, description: str) -> re.Match[str]:
        if not (match := self.take(pattern)):
            raise ValueError(f"expected {description}")
        return match

    def close(self, tag: str) -> None:
        self.expect(f"{re.escape(tag)}|{self.end}", f"{tag} after the call's arguments")

    def json(self) -> Any:
        self.take("")
        value, self.position = json.JSONDecoder().raw_decode(self.text, self.position)
        return value


class CallFormat(NamedTuple):
    """`read` starts right after a match of `opening`. It returns no call if the text turns out to be an answer."""

    name: str
    opening: re.Pattern[str]
    read: Callable[[_Cursor], list[Call]]

    def parse(self, text: str, has_ended: bool = True) -> tuple[str, list[Call]]:
        """The text outside the calls, and the calls."""
        content, calls, cursor = "", list[Call](), _Cursor(text, has_ended)
        while opening := self.opening.search(text, cursor.position):
            content += text[cursor.position : opening.start()].rstrip()
            cursor.position = opening.end()
            if not (found := self.read(cursor)):
                return text, []
            calls += found
        return content + text[cursor.position :], calls


def as_call(value: Any) -> Call:
    """Reads a call that is one JSON object."""
    if not isinstance(value, dict) or not isinstance(value.get("name"), str):
        raise ValueError('a call must be a JSON object with a "name"')
    if not value.keys() & {"arguments", "parameters"} and value.keys() - {"name", "id", "type"}:
        raise ValueError('a call must have its arguments in "arguments"')
    return _named(value["name"], value.get("arguments", value.get("parameters", {})))


def _named(name: str, arguments: Any) -> Call:
    arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    if not isinstance(arguments, dict):
        raise ValueError("a call's arguments must be a JSON object")
    return Call(name, arguments)


@functools.cache
def _after_space(pattern: str) -> re.Pattern[str]:
    return re.compile(rf"\s*+(?:{pattern})", re.DOTALL)


def _bare(value: str, next_part: str, closing: str) -> BareText:
    """A value that has swallowed the next part of its call lacks its closing tag."""
    if re.search(next_part, value):
        raise ValueError(f"expected {closing} after each value")
    return BareText(value)


def _hermes(cursor: _Cursor) -> list[Call]:
    value = cursor.json()
    cursor.close("</tool_call>")
    return [as_call(value)]


def _qwen_xml(cursor: _Cursor) -> list[Call]:
    name, arguments = cursor.expect(r"<function=([^>\n]+)>", "<function=name> after <tool_call>")[1], {}
    while found := cursor.take(r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>(?=\s*(?:<parameter=|</function>))"):
        arguments[found[1]] = _bare(found[2], r"(?m)^<parameter=[^>\n]+>|^</function>\s*</tool_call>", "</parameter>")
    cursor.expect("</function>", "</parameter> after each value, and then </function>")
    cursor.close("</tool_call>")
    return [Call(name, arguments)]


def _glm_xml(cursor: _Cursor) -> list[Call]:
    name, arguments = cursor.expect(r"[\w.:/-]+", "a tool's name after <tool_call>")[0].strip(), {}
    pair = r"<arg_key>([^<]+)</arg_key>\s*<arg_value>(.*?)</arg_value>(?=\s*(?:<arg_key>|</tool_call>|\Z))"
    while found := cursor.take(pair):
        arguments[found[1].strip()] = _bare(found[2], r"</arg_key>\s*<arg_value>", "</arg_value>")
    cursor.close("</tool_call>")
    return [Call(name, arguments)]


def _harmony(cursor: _Cursor) -> list[Call]:
    header = cursor.expect(r"(?:functions\.)?([^\s<]+).{0,80}?<\|message\|>", "<|message|> after the tool's name")
    call = _named(header[1], cursor.json())
    cursor.expect(r"<\|call\|>|<\|end\|>|\Z", "<|call|> after the call's arguments")
    return [call]


def _mistral(cursor: _Cursor) -> list[Call]:
    if header := cursor.take(r"([^\s\[]+)(?:\[CALL_ID\]\w+)?\[ARGS\]"):
        return [_named(header[1], cursor.json())]
    cursor.expect(r"(?=\[\s*\{)", "a tool's name and [ARGS]")
    return [as_call(value) for value in cursor.json()]


def _llama(cursor: _Cursor) -> list[Call]:
    # An answer in JSON may start with the same key as a call.
    if not re.search(r'"(?:parameters|arguments|function)"\s*:', cursor.text):
        return []
    value = cursor.json()
    if not {"parameters", "arguments", "function"} & value.keys():
        return []
    if not cursor.take(r"[;\s]*\Z"):
        raise ValueError("make one call at a time, with nothing after it")
    return [as_call(value)]


def _deepseek(cursor: _Cursor) -> list[Call]:
    cursor.take("<｜tool▁calls▁begin｜>")
    cursor.expect("<｜tool▁call▁begin｜>", "a call")
    fenced = cursor.take(r"function<｜tool▁sep｜>([^\s`{]+)\s*```(?:json)?")
    header = fenced or cursor.expect(r"([^\s<]+)<｜tool▁sep｜>", "a tool's name")
    call = _named(header[1], cursor.json())
    cursor.take("```")
    cursor.close("<｜tool▁call▁end｜>")
    cursor.take("<｜tool▁calls▁end｜>")
    return [call]


def _deepseek_xml(cursor: _Cursor) -> list[Call]:
    calls, tag = [], "｜DSML｜ ?"
    parameter = (
        rf'<{tag}parameter name="([^"]+)" string="(true|false)">(.*?)</{tag}parameter>'
        rf"(?=\s*(?:<{tag}parameter |</{tag}invoke>))"
    )
    while header := cursor.take(rf'<{tag}invoke name="([^"]+)">'):
        arguments = {}
        while found := cursor.take(parameter):
            text = _bare(found[3], f'<{tag}parameter name="', "the parameter's closing tag")
            arguments[found[1]] = str(text) if found[2] == "true" else read_literal(text)
        cursor.expect(f"</{tag}invoke>", "the end of each parameter, and then that of the invoke")
        calls.append(Call(header[1], arguments))
    closing = rf"</{tag}\w*calls>|{cursor.end}"
    cursor.expect(closing if calls else _NEVER, "invoke blocks, and then the end of the calls")
    return calls


def _gemma(cursor: _Cursor) -> list[Call]:
    name = cursor.expect(r"call:([^\s{]+)(?=\{)", "call:name{...}")[1]
    call = Call(name, _gemma_value(cursor))
    cursor.close("<tool_call|>")
    return [call]


def _gemma_value(cursor: _Cursor) -> Any:
    if found := cursor.take(r'<\|"\|>(.*?)<\|"\|>'):
        return found[1]
    if cursor.take(r"\["):
        return _items(cursor, "]", lambda: _gemma_value(cursor))
    if cursor.take(r"\{"):
        key = r'(?:<\|"\|>)?([^{}]+?)(?:<\|"\|>)?:'
        return dict(_items(cursor, "}", lambda: (cursor.expect(key, "a key and a colon")[1], _gemma_value(cursor))))
    return read_literal(cursor.expect(r"[\w.+-]+", 'a value, with <|"|> around any text')[0])


def _python(cursor: _Cursor, closing: str, escapes: bool) -> list[Call]:
    """Reads `name(key=value)` calls. Without `escapes`, the text between quotes is the value as it stands."""

    def argument() -> tuple[str, Any]:
        key = cursor.expect(r"([\w-]+)\s*=", "name=value")[1]
        if not escapes and cursor.take(r"""(?=['"])"""):
            return key, cursor.expect(_UNESCAPED_TEXT, "a closing quote")[2]
        return key, _python_value(cursor)

    calls = []
    cursor.take(r"\[")
    while header := cursor.take(r",?\s*([\w.-]+)\("):
        calls.append(Call(header[1], dict(_items(cursor, ")", argument))))
    if not calls:
        raise ValueError("expected name(argument=value)")
    cursor.take(r"\]")
    cursor.close(closing)
    return calls


def _python_value(cursor: _Cursor) -> Any:
    start, depth = cursor.position, 0
    while depth or cursor.position == start:
        token = cursor.expect(r""""(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+'|[\w.+-]+|[][(){},:]""", "a value")[0][-1]
        depth += (token in "[({") - (token in "])}")
    return read_literal(cursor.text[start : cursor.position])


def _items(cursor: _Cursor, closing: str, read: Callable[[], Any]) -> list[Any]:
    items = []
    while not cursor.take(re.escape(closing)):
        items.append(read())
        cursor.expect(f",|(?={re.escape(closing)})", f"a comma or {closing}")
    return items


def _format(name: str, opening: str, read: Callable[..., list[Call]], **options: Any) -> CallFormat:
    return CallFormat(name, re.compile(opening), functools.partial(read, **options))


CALL_FORMATS = (
    _format("Hermes", "<tool_call>", _hermes),
    _format("Qwen XML", "<tool_call>", _qwen_xml),
    _format("GLM XML", "<tool_call>", _glm_xml),
    _format("Harmony", r"(?:\A|<\|start\|>assistant|<\|channel\|>\w+) ?to=", _harmony),
    _format("Mistral", r"\[TOOL_CALLS\]", _mistral),
    _format("Llama", r'\A\s*+(?:<\|python_tag\|>)?\s*+(?=\{\s*"(?:name|type|function|parameters)")', _llama),
    _format("DeepSeek", "(?=<｜tool▁calls?▁begin｜>)", _deepseek),
    _format("DeepSeek XML", r"<｜DSML｜ ?\w*calls>", _deepseek_xml),
    _format("Gemma", r"<\|tool_call>", _gemma),
    _format("OLMo", "<function_calls>", _python, closing="</function_calls>", escapes=True),
    _format("LFM", r"<\|tool_call_start\|>", _python, closing="<|tool_call_end|>", escapes=True),
    _format("LFM", r"<\|tool_call_start\|>", _python, closing="<|tool_call_end|>", escapes=False),
)
