"""Chooses how a model's tool calls are read: it renders a call in the model's template, and reads it back."""

import logging
from collections.abc import Mapping
from typing import Any

import numpy as np

from rollout.chat.call_formats import CALL_FORMATS, Call
from rollout.chat.replies import Parsed, PromptEnd, ReplyReader, ResponseTemplate
from rollout.chat.template import EXAMPLE_TOOL, QUESTION, ChatTemplate, example_call
from rollout.errors import TemplateError
from rollout.reasoning import open_thought
from rollout.records import Completion

ARGUMENTS = {"text": "two words", "digits": "12", "count": -3, "exact": False, "values": [1, 2.5]}
# Tells formats apart that differ only in how they quote.
AWKWARD_ARGUMENTS = ARGUMENTS | {"text": ' it\'s "é"\n\\n '}

log = logging.getLogger(__name__)


def proven_reader(
    template: ChatTemplate, response_template: ResponseTemplate | None, is_required: bool
) -> ReplyReader | None:
    """A reader that passes. No built-in format is tried if `response_template` is required."""
    if not template.call_form:
        return None
    given = ReplyReader(template, response_template=response_template)
    by_given = _read_back(given, ARGUMENTS) if response_template else None
    built_in = None if is_required else _built_in_reader(template)
    if not (built_in and (by_built_in := _read_back(built_in, ARGUMENTS))):
        return given if by_given else None
    if by_given:
        # Where both know the format, ours also reads its variants, and arguments that spell its tags.
        return built_in if by_built_in.reasoning == by_given.reasoning else given
    if response_template:
        log.warning(
            "The response_template of %s cannot read the calls that its chat template writes. They are read as %s",
            template.model.name,
            built_in.name,
        )
    return built_in


def _built_in_reader(template: ChatTemplate) -> ReplyReader | None:
    readers = (ReplyReader(template, call_format) for call_format in CALL_FORMATS)
    passing = [reader for reader in readers if _read_back(reader, ARGUMENTS)]
    return next((reader for reader in passing if _read_back(reader, AWKWARD_ARGUMENTS)), next(iter(passing), None))


def _read_back(reader: ReplyReader, arguments: Mapping[str, Any]) -> Parsed | None:
    """The parts of a rendered reply, if its call is the one that went in."""
    template, tools = reader.template, [EXAMPLE_TOOL]
    try:
        prompt_ids = template.tokens.encode(template.render([QUESTION], tools))
        text = template.render([QUESTION, example_call(arguments) | {"reasoning_content": "So."}], tools, ending="none")
    except TemplateError:
        return None
    ids = template.tokens.encode(text.rstrip())
    # A template may start a finished turn differently from one that the model is about to write.
    shared = min(len(prompt_ids), len(ids))
    start = int(np.argmin([*(prompt_ids[:shared] == ids[:shared]), False]))
    decode, reply_ids = template.model.tokenizer.decode, ids[start:]
    prompt, has_ended = decode(ids[:start].tolist()), template.closes_turns
    reply = decode(reply_ids[: len(reply_ids) - has_ended].tolist(), clean_up_tokenization_spaces=False)
    completion = Completion(
        reply_ids, np.zeros(len(reply_ids), np.float32), reply, "stop" if has_ended else "length", ()
    )
    parsed = reader.read(completion, PromptEnd(prompt, ids[:start].tolist(), open_thought(prompt)), tools, ())
    expected = [Call(EXAMPLE_TOOL["function"]["name"], dict(arguments))]
    # False equals 0, but is another type.
    return parsed if parsed.calls == expected and parsed.calls[0].arguments["exact"] is False else None
