"""Chooses how a model's tool calls are read: it renders a call in the model's template, and reads it back."""

import logging
from collections.abc import Mapping
from typing import Any

import numpy as np

from rollout.chat.call_formats import CALL_FORMATS, Call
from rollout.chat.replies import PromptEnd, ReplyReader, ResponseTemplate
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
    """The first reader that passes. The built-in formats are tried unless `response_template` is required."""
    if not template.call_form:
        return None
    if response_template:
        reader = ReplyReader(template, response_template=response_template)
        if _reads_back(reader, ARGUMENTS):
            return reader
        if is_required:
            return None
    built_in = [ReplyReader(template, call_format) for call_format in CALL_FORMATS]
    passing = [reader for reader in built_in if _reads_back(reader, ARGUMENTS)]
    if not passing:
        return None
    reader = next((reader for reader in passing if _reads_back(reader, AWKWARD_ARGUMENTS)), passing[0])
    if response_template:
        log.warning(
            "The response_template of %s cannot read the calls that its chat template writes. They are read as %s",
            template.model.name,
            reader.name,
        )
    return reader


def _reads_back(reader: ReplyReader, arguments: Mapping[str, Any]) -> bool:
    template, tools = reader.template, [EXAMPLE_TOOL]
    try:
        prompt_ids = template.tokens.encode(template.render([QUESTION], tools))
        text = template.render([QUESTION, example_call(arguments) | {"reasoning_content": "So."}], tools, ending="none")
    except TemplateError:
        return False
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
    return parsed.calls == expected and parsed.calls[0].arguments["exact"] is False
