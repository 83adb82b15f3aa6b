"""Reads the tool calls in a reply: by the tokenizer's response template, or as Qwen, Hermes and Llama 3 write them."""

import json
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from rollout.chat.messages import Message
from rollout.detokenize import before_stop
from rollout.records import Completion

HERMES_OPENING = "<tool_call>"
_HERMES_CALL = re.compile(r"<tool_call>\s*")
_HERMES_CLOSING = re.compile(r"\s*(?:</tool_call>|\Z)")
_LLAMA_CALL = re.compile(r'\s*+(?:<\|python_tag\|>)?\s*+(?=\{\s*"(?:name|type|function|parameters)")')
_END_OF_REASONING = "</think>"


class Parsed(NamedTuple):
    """A reply's content, tool calls and reasoning.

    If a call is malformed, `fault` says how, and the whole reply is content.
    """

    content: str
    calls: list[dict[str, Any]]
    fault: str | None = None
    reasoning: str | None = None


def parse_reply(
    tokenizer: Any,
    template: str,
    prompt: str,
    completion: Completion,
    tools: list[dict[str, Any]] | None,
    stops: Sequence[str],
) -> Parsed:
    text = completion.text
    try:
        if getattr(tokenizer, "response_template", None):
            parsed = _by_response_template(tokenizer, prompt, completion, stops)
            return parsed if tools or not parsed.calls else Parsed(text, [])
        if not tools:
            return Parsed(text, [])
        # A call inside the reasoning does not count.
        thought, end, answer = text.rpartition(_END_OF_REASONING)
        content, calls = _hermes(answer) if HERMES_OPENING in template + answer else _llama(answer)
        return Parsed((thought + end + content).strip() if calls else text, calls)
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        return Parsed(text, [], str(error) if tools else None)


def as_message(parsed: Parsed, turn: int) -> Message:
    """Converts a parsed reply to an assistant message in OpenAI's format."""
    message: Message = {"role": "assistant", "content": parsed.content or (None if parsed.calls else "")}
    if parsed.reasoning:
        message["reasoning_content"] = parsed.reasoning
    if parsed.calls:
        message["tool_calls"] = [
            # Nine letters and digits, as Mistral's templates demand.
            {"id": f"c{turn:05d}{index:03d}", "type": "function", "function": call}
            for index, call in enumerate(parsed.calls)
        ]
    return message


def _by_response_template(tokenizer: Any, prompt: str, completion: Completion, stops: Sequence[str]) -> Parsed:
    # With its special tokens, which such templates go by.
    sampled = tokenizer.decode(completion.token_ids.tolist(), clean_up_tokenization_spaces=False)
    message = tokenizer.parse_response(before_stop(sampled, stops), prefix=prompt)
    calls = [_read_call(call.get("function", call)) for call in message.get("tool_calls") or ()]
    reasoning = message.get("reasoning_content") or message.get("thinking")
    return Parsed(message.get("content") or "", calls, None, reasoning)


def _hermes(text: str) -> tuple[str, list[dict[str, Any]]]:
    content, calls, position = "", [], 0
    while opening := _HERMES_CALL.search(text, position):
        content += text[position : opening.start()].rstrip()
        call, end = json.JSONDecoder().raw_decode(text, opening.end())
        if not (closing := _HERMES_CLOSING.match(text, end)):
            raise ValueError("expected </tool_call> after the call's JSON object")
        calls.append(_read_call(call))
        position = closing.end()
    return content + text[position:], calls


def _llama(text: str) -> tuple[str, list[dict[str, Any]]]:
    if not (opening := _LLAMA_CALL.match(text)):
        return text, []
    call, end = json.JSONDecoder().raw_decode(text, opening.end())
    # An answer in JSON, which happens to have such a key.
    if not {"parameters", "arguments", "function"} & call.keys():
        return text, []
    # Llama 3's template refuses a message with several.
    if text[end:].strip("; \t\n"):
        raise ValueError("make one call at a time, with nothing after it")
    return "", [_read_call(call)]


def _read_call(call: Any) -> dict[str, Any]:
    if not isinstance(call, dict) or not isinstance(call.get("name"), str):
        raise ValueError('a call must be a JSON object with a "name"')
    arguments = call.get("arguments", call.get("parameters", {}))
    if isinstance(arguments, str):
        arguments = json.loads(arguments)
    if not isinstance(arguments, dict):
        raise ValueError("a call's arguments must be a JSON object")
    # An escape for half a character would give text that cannot be tokenized.
    json.dumps(call, ensure_ascii=False).encode()
    return {"name": call["name"], "arguments": json.dumps(arguments, ensure_ascii=False, allow_nan=False)}
