"""The one way from messages to a prompt's ids, and from a reply's ids to a message, for one model."""

import functools
import json
import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from rollout.chat.history import ChatPrompt, Exchange, PromptBuilder, Settings
from rollout.chat.messages import Message, prompt_messages, read_messages
from rollout.chat.proof import proven_reader
from rollout.chat.replies import Parsed, PromptEnd, ReplyReader, ResponseTemplate, as_message
from rollout.chat.template import ChatTemplate, Variables, read_variables
from rollout.chat.tools import Schemas, tool_schemas
from rollout.errors import InputError, TemplateError, require
from rollout.model import Messages, Model, read_chat_template
from rollout.reasoning import open_thought
from rollout.records import Completion, ReplyParts, TokenIds

# Enough to show how the template starts the model's turn.
PROMPT_END_TOKENS = 32

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ChatOptions:
    """How messages and replies are converted. `Client` documents the arguments that `read` takes."""

    chat_template: str | None = None
    variables: Variables = field(default_factory=dict)
    response_template: ResponseTemplate | None = None
    allow_special_tokens: bool = False
    trust_remote_code: bool = False

    @classmethod
    def read(
        cls,
        chat_template: str | os.PathLike[str] | None = None,
        chat_template_kwargs: Variables | str | None = None,
        response_template: ResponseTemplate | str | os.PathLike[str] | None = None,
        allow_special_tokens: bool = False,
        trust_remote_code: bool = False,
    ) -> Self:
        return cls(
            read_chat_template(chat_template) if chat_template else None,
            read_variables(chat_template_kwargs),
            read_response_template(response_template) if response_template else None,
            allow_special_tokens,
            trust_remote_code,
        )

    def as_settings(self) -> dict[str, Any]:
        """Those that change prompts or replies, under `Client`'s names for them."""
        return {
            "chat_template": self.chat_template,
            "chat_template_kwargs": dict(self.variables),
            "response_template": self.response_template,
            "allow_special_tokens": self.allow_special_tokens,
        }


def read_response_template(given: ResponseTemplate | str | os.PathLike[str]) -> ResponseTemplate:
    """A response template, or that in the JSON file that it names."""
    try:
        template = given if isinstance(given, Mapping) else json.loads(Path(given).read_bytes())
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"response_template is neither a mapping nor a readable JSON file: {error}") from None
    require(
        isinstance(template, Mapping) and "fields" in template, "response_template needs 'fields', as in transformers"
    )
    return dict(template)


class ChatCodec:
    """Its methods may block, so async code calls them in a thread. The tokenizer loads on first use.

    With a `limit`, a prompt that has far more tokens raises `ContextFullError` before it is all tokenized.
    """

    def __init__(self, model_name: str, options: ChatOptions) -> None:
        self.model = Model(model_name, options.chat_template, options.trust_remote_code)
        self._options = options
        if options.response_template:
            self._check_response_template()

    @functools.cached_property
    def template(self) -> ChatTemplate:
        return ChatTemplate(self.model, self._options.variables, self._options.allow_special_tokens)

    def is_document(self, prompt: str | Messages) -> bool:
        """Whether a task's prompt is continued as it is: text, for a model without a chat template."""
        return isinstance(prompt, str) and not self.template.exists

    def encode(self, prompt: str | Messages, limit: int | None = None) -> TokenIds:
        """The ids of a string as it is, or of messages in the chat template."""
        if not isinstance(prompt, str):
            return self.prompt(read_messages(prompt), limit=limit).token_ids
        self.model.refuse_overlong(prompt, limit)
        return self.model.encode(prompt)

    def encode_task(
        self,
        prompt: str | Messages,
        system: str | None = None,
        tools: Schemas = None,
        variables: object = None,
        limit: int | None = None,
    ) -> TokenIds:
        """The ids that `Session.answer` sends for a task's prompt."""
        if self.is_document(prompt) and not tools:
            text = f"{system}\n\n{prompt}" if system else str(prompt)
            self.model.refuse_overlong(text, limit)
            return self.model.checked_ids(self.model.tokenizer.encode(text))
        return self.prompt(read_messages(prompt_messages(prompt, system)), tools, variables, limit=limit).token_ids

    def prompt(
        self,
        messages: list[Message],
        tools: Sequence[Any] | None = None,
        variables: object = None,
        may_continue: bool = True,
        earlier: Sequence[Exchange] = (),
        rows: Sequence[TokenIds] = (),
        limit: int | None = None,
    ) -> ChatPrompt:
        """The prompt of a turn. It continues the ids of an `earlier` turn wherever the messages still have that."""
        settings = Settings(tool_schemas(tools), read_variables(variables))
        prompt = PromptBuilder(self.template, messages, settings, may_continue, earlier, limit).build(rows)
        if settings.tools:
            self._require_tools_shown(settings.tools, prompt.text, messages)
            self.call_reader()
        return prompt

    def call_reader(self) -> ReplyReader:
        """The reader that has read a rendered call back. Raises if there is none."""
        if self._call_reader:
            return self._call_reader
        if not self.template.call_form:
            cause, fix = "its chat template writes none", "a chat_template that does, with a response_template"
        elif self._options.response_template:
            cause, fix = "response_template misreads one that the chat template wrote", "another, or none"
        else:
            cause, fix = "its chat template writes them in an unknown format", "a response_template that describes it"
        raise TemplateError(f"the tool calls of {self.model.name} cannot be read, as {cause}: pass {fix}")

    def reply(
        self, completion: Completion, prompt: ChatPrompt, parse_calls: bool, stops: Sequence[str], turn: int
    ) -> tuple[Message, Completion, str | None]:
        """A turn's message, its completion with the parts known, and what is wrong with a malformed call."""
        parsed = self._parse(completion, prompt.end, prompt.settings.tools if parse_calls else None, stops)
        parts = ReplyParts(completion.text, parsed.answer, parsed.reasoning)
        # To a template that knows no reasoning, think tags are the content that a prompt asked for.
        if not (self.template.reasoning_place or self._response_template) and "think>" in completion.text:
            thought = f"<think>{parsed.reasoning}</think>" * (parsed.reasoning is not None)
            content = thought + parsed.content if parsed.calls else completion.text
            parsed = parsed._replace(content=content, reasoning=None)
        return as_message(parsed, turn), replace(completion, _splitter=parts), parsed.fault

    def split(self, completion: Completion, prompt_end: TokenIds, stops: Sequence[str]) -> ReplyParts:
        """The parts of a reply whose prompt is known only by its last ids."""
        if not self._has_tokenizer:
            return ReplyParts.of(completion.text, completion.finish_reason)
        text = self.model.tokenizer.decode(ids := prompt_end.tolist())
        parsed = self._parse(completion, PromptEnd(text, ids, open_thought(text)), None, stops)
        return ReplyParts(completion.text, parsed.answer, parsed.reasoning)

    @functools.cached_property
    def _response_template(self) -> ResponseTemplate | None:
        return self._options.response_template or getattr(self.model.tokenizer, "response_template", None)

    @functools.cached_property
    def _call_reader(self) -> ReplyReader | None:
        return proven_reader(self.template, self._response_template, bool(self._options.response_template))

    @functools.cached_property
    def _has_tokenizer(self) -> bool:
        try:
            return self.model.tokenizer is not None
        except InputError as error:
            log.warning("Reasoning is found only by its tags in the engine's text, as we %s", error)
            return False

    def _parse(self, completion: Completion, prompt: PromptEnd, tools: Schemas, stops: Sequence[str]) -> Parsed:
        reader = self.call_reader() if tools else ReplyReader(self.template, None, self._response_template)
        return reader.read(completion, prompt, tools, stops)

    def _check_response_template(self) -> None:
        tokenizer = self.model.tokenizer
        require(hasattr(tokenizer, "get_response_parser"), "response_template needs transformers 5.17 or newer")
        try:
            tokenizer.get_response_parser(self._options.response_template, prefix="")
        # Its errors, and those of the patterns in it, share no base class.
        except Exception as error:
            raise InputError(f"response_template is not valid: {error}") from None

    def _require_tools_shown(self, tools: list[dict[str, Any]], excerpt: str, messages: list[Message]) -> None:
        def is_named(name: str) -> bool:
            return name in excerpt or any(name in message["content"] for message in messages)

        template = self.template
        # DeepSeek's templates leave it to the system message to describe the tools.
        if template.lists_tools or (template.call_form and all(is_named(tool["function"]["name"]) for tool in tools)):
            return
        raise TemplateError(
            f"the chat template of {self.model.name} ignores tools, so the model would never see them: "
            + "describe each in the system message, or " * bool(template.call_form)
            + "pass a chat_template that lists them (and a response_template, if its calls have a format of their own)"
        )


class LazySplitter:
    """Splits a completion when it is first asked to, so that generating from ids loads no tokenizer."""

    __slots__ = ("_codec", "_parts", "_prompt_end", "_stops", "text")

    def __init__(self, codec: ChatCodec, prompt_ids: list[int] | TokenIds, stops: Sequence[str], text: str) -> None:
        self.text = text
        self._codec = codec
        self._prompt_end = np.array(prompt_ids[-PROMPT_END_TOKENS:], np.int32)
        self._stops = stops
        self._parts: ReplyParts | None = None

    def split(self, completion: Completion) -> ReplyParts:
        if self._parts is None:
            self._parts = self._codec.split(completion, self._prompt_end, self._stops)
        return self._parts

    def __deepcopy__(self, _: object) -> None:
        """Keeps the tokenizer out of `dataclasses.asdict`. A copy of a whole completion gets the parts instead."""
