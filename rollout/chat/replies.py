"""Reads a reply's reasoning, content and tool calls from its sampled ids."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from rollout.chat.arguments import typed_arguments
from rollout.chat.call_formats import Call, CallFormat, as_call
from rollout.chat.messages import REASONING_KEYS, Message
from rollout.chat.special_tokens import unescape
from rollout.chat.template import ChatTemplate
from rollout.chat.tools import Schemas
from rollout.reasoning import Tags, Thought, split_reasoning
from rollout.records import Completion, ReplyParts

ResponseTemplate = Mapping[str, Any]
_MALFORMED = (ValueError, LookupError, TypeError, RecursionError)
# Their words are ordinary tokens, and so would stay when the special ones go.
_HARMONY_HEADER = re.compile(r"(?:<\|start\|>|<\|channel\|>).{0,120}?(?:<\|message\|>|\Z)")
_HARMONY_ANSWER = "<|channel|>final"


class PromptEnd(NamedTuple):
    """What a reply continues: the last of its prompt's text and ids, and the thought that is open there."""

    text: str
    token_ids: Sequence[int]
    thought: Tags | None


class Parsed(NamedTuple):
    """A reply's parts. If a call is malformed, `fault` says how, and the call stays in `content`.

    `answer` is the part of the content that is graded.
    """

    content: str
    reasoning: str | None
    calls: Sequence[Call] = ()
    fault: str | None = None
    answer: str = ""


class ReplyReader(NamedTuple):
    """Reads replies by a response template of transformers, or else by a built-in format."""

    template: ChatTemplate
    call_format: CallFormat | None = None
    response_template: ResponseTemplate | None = None

    @property
    def name(self) -> str:
        return self.call_format.name if self.call_format else "response_template"

    def read(self, completion: Completion, prompt: PromptEnd, tools: Schemas, stops: Sequence[str]) -> Parsed:
        """Without `tools`, whatever looks like a call is part of the answer."""
        text, end_token = self.template.tokens.decode(completion, prompt.token_ids, stops)
        opening = self.call_format.opening if self.call_format and tools else None
        has_ended = completion.finish_reason == "stop"
        thought = split_reasoning(text, prompt.thought, opening, has_ended)
        unparsed = Parsed(thought.rest, thought.reasoning)
        if thought.left_open and opening and has_ended and opening.search(text):
            return self._plain(unparsed._replace(fault="end your reasoning before you make a call"))
        try:
            parsed = self._parse(thought, text + end_token, prompt, tools, has_ended)
        except _MALFORMED as error:
            return self._plain(unparsed._replace(fault=unescape(str(error)) if tools else None))
        return self._plain(parsed if parsed and (tools or not parsed.calls) else unparsed)

    def _parse(self, thought: Thought, whole: str, prompt: PromptEnd, tools: Schemas, has_ended: bool) -> Parsed | None:
        if self.response_template:
            tokenizer = self.template.model.tokenizer
            message = tokenizer.parse_response(whole, self.response_template, prefix=prompt.text, tools=tools)
            reasoning = next(filter(None, map(message.get, REASONING_KEYS)), None)
            calls = [as_call(call.get("function", call)) for call in message.get("tool_calls") or ()]
            content = message.get("content") or ""
            # Some templates take a thought for content if it never ends, or know no reasoning at all.
            if not (reasoning or calls) and thought.reasoning is not None:
                return None
        elif self.call_format and tools:
            reasoning = thought.reasoning
            content, calls = self.call_format.parse(thought.rest, has_ended)
        else:
            return None
        if len(calls) > 1 and not self.template.takes_parallel_calls:
            raise ValueError("make one call at a time")
        return Parsed(content.rstrip() if calls else content, reasoning, [_finished(call, tools) for call in calls])

    def _plain(self, parsed: Parsed) -> Parsed:
        """Sets the answer, and removes the special tokens from every part."""
        answer = parsed.content
        if parsed.fault:
            # Without a format, where the call starts is unknown.
            call = self.call_format and self.call_format.opening.search(answer)
            answer = answer[: call.start()].rstrip() if call else ""
        answer = answer[max(0, answer.find(_HARMONY_ANSWER)) :]
        reasoning = parsed.reasoning and self.template.tokens.as_plain_text(parsed.reasoning)
        return parsed._replace(content=self._text(parsed.content), reasoning=reasoning, answer=self._text(answer))

    def _text(self, text: str) -> str:
        tokens = self.template.tokens
        if _HARMONY_HEADER.search(text) and "<|channel|>" in tokens.spellings.values():
            text = _HARMONY_HEADER.sub("\n", text).strip()
        return tokens.as_plain_text(text)


def as_message(parsed: Parsed, turn: int) -> Message:
    """Converts a parsed reply to an assistant message in OpenAI's format."""
    message: Message = {"role": "assistant", "content": parsed.content or (None if parsed.calls else "")}
    if parsed.reasoning:
        message["reasoning_content"] = parsed.reasoning
    if parsed.calls:
        message["tool_calls"] = [
            {
                # Nine letters and digits, as Mistral's templates demand.
                "id": f"c{turn:05d}{index:03d}",
                "type": "function",
                "function": {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)},
            }
            for index, call in enumerate(parsed.calls)
        ]
    return message


def whole_message(completion: Completion) -> Message:
    """A reply as a message that is not parsed, unless its text alone would not show where the reasoning ends."""
    if completion.answer == ReplyParts.of(completion.text, completion.finish_reason).answer:
        return {"role": "assistant", "content": completion.text}
    return as_message(Parsed(completion.answer, completion.reasoning), 0)


def _finished(call: Call, tools: Schemas) -> Call:
    arguments = typed_arguments(call.name, call.arguments, tools)
    # Raises for NaN, and for an escape of half a character, which would give text that cannot be tokenized.
    encoded = unescape(json.dumps([call.name, arguments], ensure_ascii=False, allow_nan=False)).encode()
    return Call(*json.loads(encoded))
