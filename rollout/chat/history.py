"""Turns messages into a prompt that continues an earlier turn's ids, wherever the conversation still has that turn.

The ids of earlier turns are never rebuilt from text. Only the new messages are tokenized, with the joining text
that the chat template puts around them. If the agent or the template has changed what came before, the prompt is
the template's own, from scratch.

A long conversation is rendered as an excerpt. It is also rendered whole each time that it has doubled, and a template
that then disagrees with its excerpts gets no more of them.
"""

import copy
import functools
import itertools
import operator
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import msgspec
import numpy as np

from rollout.chat.excerpts import Excerpt, TextPrefix
from rollout.chat.messages import Message, is_prefill, same_message
from rollout.chat.replies import PromptEnd
from rollout.chat.special_tokens import unescape
from rollout.chat.template import MARKER, OTHER_MARKER, ChatTemplate, Variables
from rollout.chat.tools import Schemas
from rollout.detokenize import CONTEXT_TOKENS
from rollout.errors import TemplateError
from rollout.reasoning import Tags, open_thought
from rollout.records import Completion, TokenIds

# Trying to continue a turn takes a pass over the text, which a template that rewrites them all would repeat for each.
MAX_TURNS_TRIED = 8
# The variables, with their values, by which templates keep earlier reasoning.
KEEPS_REASONING = {
    "preserve_thinking": "true",
    "clear_thinking": "false",
    "drop_thinking": "false",
    "truncate_history_thinking": "false",
}


class Settings(NamedTuple):
    """What a template is given beside the messages."""

    tools: Schemas
    variables: Variables


class Rendering(msgspec.Struct, frozen=True, gc=False):
    """What a prompt's text was, whole and in its excerpt. The two were last compared at `checked_messages`."""

    whole: TextPrefix
    excerpt: Excerpt
    in_excerpt: TextPrefix
    checked_messages: int


class ChatPrompt(NamedTuple):
    """A turn's prompt.

    Attributes:
        text: The text of its excerpt, which starts and ends as the whole does.
        parent: The earlier turn whose ids it continues.
        new_messages: Copies of the messages after the parent's, without `prefill`.
        last_given: The last of its messages before `prefill`, as it was given.
        restart_cause: Why it does not continue the latest turn that it has, and the fix.
    """

    token_ids: TokenIds
    text: str
    settings: Settings
    rendering: Rendering
    parent: "Exchange | None"
    new_messages: list[Message]
    last_given: Message
    prefill: Message | None
    thought: Tags | None
    restart_cause: str | None

    @property
    def end(self) -> PromptEnd:
        return PromptEnd(self.text, self.token_ids[-CONTEXT_TOKENS:].tolist(), self.thought)


# A run holds a million of these, which are in no cycle and would lengthen each pause of the garbage collector.
class Exchange(msgspec.Struct, frozen=True, eq=False, gc=False):
    """One chat turn, whose ids are the first `end` of the session's `row`.

    Its messages are the first `count` of `transcript`, which the turns that continue it share. They end with a
    copy of `last`, the model's whole turn. That is `reply`, after `prefill` if the prompt had one.
    """

    transcript: list[Message]
    count: int
    last: Message
    last_given: Message
    prefill: Message | None
    reply: Message
    settings: Settings
    rendering: Rendering
    completion: Completion
    row: int
    end: int

    @classmethod
    def of(cls, prompt: ChatPrompt, reply: Message, completion: Completion, row: int) -> "Exchange":
        transcript = []
        if parent := prompt.parent:
            transcript = parent.transcript if len(parent.transcript) == parent.count else parent.messages
        whole = _after_prefill(prompt.prefill, reply, prompt.thought) if prompt.prefill else reply
        # The agent can reach the transcript, and an edit there must not pass for what was sampled.
        transcript += [*prompt.new_messages, copy.deepcopy(whole)]
        end = len(prompt.token_ids) + len(completion.token_ids)
        turn = whole, prompt.last_given, prompt.prefill, reply, prompt.settings, prompt.rendering
        return cls(transcript, len(transcript), *turn, completion, row, end)

    @property
    def messages(self) -> list[Message]:
        return self.transcript[: self.count]

    def has_same_prompt(self, messages: list[Message]) -> bool:
        """Whether `messages` start with exactly its prompt's: only then does `MessageReader` reuse the last one."""
        return messages[self.count - 2] is self.last_given

    def starts(self, messages: list[Message]) -> bool:
        return (
            self.count <= len(messages)
            and same_message(self.last, messages[self.count - 1])
            and (self.has_same_prompt(messages) or all(map(same_message, self.messages, messages)))
        )


class _Step(NamedTuple):
    """What a prompt's text adds to the one before, and the part of that from the reply's end token on."""

    added: str
    joint: str


class PromptBuilder:
    """Builds one turn's prompt, and refuses one that is far over `limit` tokens."""

    def __init__(
        self,
        template: ChatTemplate,
        messages: list[Message],
        settings: Settings,
        may_continue: bool,
        earlier: Sequence[Exchange],
        limit: int | None,
    ) -> None:
        self._template = template
        self._messages = messages = _with_prefills_joined(messages, earlier)
        self._settings = earlier[-1].settings if earlier and earlier[-1].settings == settings else settings
        self._earlier = earlier
        self._limit = limit
        # The model's own finished reply is not a prefill, even at the end.
        self._continues = (
            may_continue
            and len(messages) > 1
            and is_prefill(messages[-1])
            and not any(exchange.count == len(messages) and exchange.starts(messages) for exchange in earlier)
        )

    def build(self, rows: Sequence[TokenIds]) -> ChatPrompt:
        template, messages, cause = self._template, self._messages, self._reasoning_left_out()
        for exchange in itertools.islice(_in_history(self._earlier, messages), MAX_TURNS_TRIED):
            if continued := self._continue(exchange):
                text, joint, rendering = continued
                new_ids = template.tokens.encode(joint, self._limit)
                token_ids = _extended(template, rows[exchange.row][: exchange.end], exchange.completion, joint, new_ids)
                # An excerpt would go unused for messages that are read anew in every turn.
                if self._takes_excerpts and exchange.has_same_prompt(messages):
                    rendering = self._shortened(rendering)
                return self._prompt(token_ids, text, rendering, exchange, cause)
            cause = cause or self._why_rewritten(exchange)
        token_ids, whole = template.tokens.encode(self._whole_text, self._limit), TextPrefix().then(self._whole_text)
        return self._prompt(token_ids, self._whole_text, Rendering(whole, Excerpt(), whole, 0), None, cause)

    def _prompt(
        self, token_ids: TokenIds, text: str, rendering: Rendering, parent: Exchange | None, cause: str | None
    ) -> ChatPrompt:
        end, prefill = len(self._messages) - self._continues, self._messages[-1] if self._continues else None
        thought = (self._template.thought_left_open(prefill) if prefill else None) or open_thought(text)
        # The record reaches the agent, and what it does to that must not change later prompts.
        new = copy.deepcopy(self._messages[parent.count if parent else 0 : end])
        last = self._messages[end - 1]
        return ChatPrompt(token_ids, text, self._settings, rendering, parent, new, last, prefill, thought, cause)

    @functools.cached_property
    def _whole_text(self) -> str:
        return self._render(self._messages)

    def _render(self, messages: list[Message]) -> str:
        return self._template.render(messages, *self._settings, "continue" if self._continues else "new turn")

    def _continue(self, exchange: Exchange) -> tuple[str, str, Rendering] | None:
        """The text, the joint and the rendering of a prompt that continues `exchange`, if the template allows one."""
        whole, excerpt, in_excerpt, checked = msgspec.structs.astuple(exchange.rendering)
        text, step = self._step_in_excerpt(exchange)
        if not step or len(self._messages) >= 2 * checked:
            whole_step = self._step(exchange, self._messages, 0, whole, self._whole_text)
            if step and step != whole_step:
                self._template.stop_excerpts()
            if step and step == whole_step:
                checked = len(self._messages)
            else:
                text, step, excerpt, in_excerpt, checked = self._whole_text, whole_step, Excerpt(), whole, 0
        if not step:
            return None
        return text, step.joint, Rendering(whole.then(step.added), excerpt, in_excerpt.then(step.added), checked)

    def _step_in_excerpt(self, exchange: Exchange) -> tuple[str, _Step | None]:
        excerpt, in_excerpt = exchange.rendering.excerpt, exchange.rendering.in_excerpt
        if not (excerpt.omitted and self._takes_excerpts and exchange.has_same_prompt(self._messages)):
            return "", None
        messages = excerpt.of(self._messages)
        try:
            text = self._render(messages)
        # If the whole conversation is refused too, its error has the right positions.
        except TemplateError:
            return "", None
        return text, self._step(exchange, messages, excerpt.omitted, in_excerpt, text)

    @functools.cached_property
    def _takes_excerpts(self) -> bool:
        return self._template.takes_excerpts(self._settings.variables)

    def _shortened(self, rendering: Rendering) -> Rendering:
        excerpt, in_excerpt = rendering.excerpt.shortened(self._messages, self._template.tags), rendering.in_excerpt
        if excerpt.omitted > rendering.excerpt.omitted:
            try:
                in_excerpt = TextPrefix().then(self._render(excerpt.of(self._messages)))
            except TemplateError:
                return rendering
        return Rendering(rendering.whole, excerpt, in_excerpt, rendering.checked_messages)

    def _step(
        self, exchange: Exchange, messages: list[Message], omitted: int, prompt: TextPrefix, text: str
    ) -> _Step | None:
        """How `text`, which renders `messages`, continues an exchange. None unless it keeps its prompt and reply."""
        reply, count, added = exchange.reply, exchange.count - omitted, text[prompt.length :]
        parts = reply["content"], reply.get("reasoning_content", "")
        if not (prompt.starts(text) and all(_shows(added, part) for part in parts)):
            return None
        stand_in: Message = {"role": "assistant", "content": MARKER}
        if calls := reply.get("tool_calls"):
            # With the agent's ids for the calls, by which a template may match their results.
            *first, last = messages[count - 1]["tool_calls"]
            marked = last | {"function": last["function"] | {"arguments": {"text": MARKER}}}
            stand_in |= {"content": "", "tool_calls": [*first, marked]}
        # Even an empty thought has tags, which the template must keep.
        if has_thought := exchange.completion.reasoning is not None and self._template.reasoning_place is not None:
            stand_in["reasoning_content"] = OTHER_MARKER
        try:
            before, found, after = self._render([*messages[: count - 1], stand_in, *messages[count:]]).partition(MARKER)
        except TemplateError:
            return None
        if not found or (has_thought and OTHER_MARKER not in before):
            return None
        suffix = self._template.call_suffix if calls else ""
        joint = after[len(suffix) :]
        return _Step(added, joint) if joint and after.startswith(suffix) else None

    def _reasoning_left_out(self) -> str | None:
        if not self._earlier or (latest := self._earlier[-1]).count > len(self._messages):
            return None
        reply = self._messages[latest.count - 1]
        if "reasoning_content" in latest.last and "reasoning_content" not in reply and reply["role"] == "assistant":
            return "the agent hands replies back without their reasoning_content. Have it append each message whole"
        return None

    def _why_rewritten(self, exchange: Exchange) -> str:
        if exchange.settings != self._settings:
            return "the agent changes its tools or chat_template_kwargs between turns. Keep them the same"
        template = self._template
        name = f"the chat template of {template.model.name}"
        thoughts = (message.get("reasoning_content") for message in reversed(exchange.messages))
        is_dropped = not _shows(self._whole_text, next(filter(None, thoughts), ""))
        switches = (f"{key} = {value}" for key, value in KEEPS_REASONING.items() if template.names(key))
        switch = next(switches, None)
        fix = f"Set {switch} in chat_template_kwargs" if switch else "Pass a chat_template that only appends"
        if is_dropped or exchange.completion.reasoning == "":
            return f"{name} drops the reasoning of earlier turns. {fix}"
        return f"{name} writes earlier turns differently once more follow. {fix}"


def _after_prefill(prefill: Message, reply: Message, thought: Tags | None) -> Message:
    if thought and thought.closing not in reply["content"]:
        before, _, start = prefill["content"].rpartition(thought.opening)
        reasoning = f"{prefill.get('reasoning_content', start).strip()} {reply.get('reasoning_content', '')}"
        return reply | {"content": before.lstrip() + reply["content"], "reasoning_content": reasoning.strip()}
    return prefill | reply | {"content": prefill["content"] + reply["content"]}


def _with_prefills_joined(messages: list[Message], earlier: Sequence[Exchange]) -> list[Message]:
    """Makes one turn of each prefill and its reply, which agents hand back as two messages."""
    for exchange in filter(operator.attrgetter("prefill"), earlier):
        pair, at = [exchange.prefill or {}, exchange.reply], exchange.count - 1
        if len(messages) > at + 1 and all(map(same_message, pair, messages[at : at + 2])):
            # A copy, since the same object would claim that all before it is the same.
            messages = [*messages[:at], dict(exchange.last), *messages[at + 2 :]]
    return messages


def _in_history(earlier: Sequence[Exchange], messages: list[Message]) -> Iterator[Exchange]:
    """The exchanges that `messages` continue: the longest first, and among equals the latest."""
    ordered = sorted(earlier, key=operator.attrgetter("count"))[::-1]
    return (exchange for exchange in ordered if exchange.starts(messages))


def _extended(template: ChatTemplate, ids: TokenIds, completion: Completion, joint: str, new_ids: TokenIds) -> TokenIds:
    """Appends the joint's ids to a turn's, with one token between them that ends the turn."""
    tokens = template.tokens
    sampled_end = tokens.spellings.get(int(ids[-1])) if completion.finish_reason == "stop" else None
    closer = tokens.pattern.match(joint.lstrip())
    # An end token need not be a special one.
    if completion.finish_reason == "stop" and ids[-1] == new_ids[0] and int(ids[-1]) in tokens.added_ids:
        return np.concatenate([ids, new_ids[1:]])
    if not (closer and sampled_end) or sampled_end in template.call_suffix:
        return np.concatenate([ids, new_ids])
    # The closer was encoded too, for the sake of what follows it.
    closer_at = next(position for position, token_id in enumerate(new_ids) if int(token_id) in tokens.spellings)
    only_ends_turn = template.closes_turns and tokens.pattern.match(joint.lstrip()[closer.end() :].lstrip())
    if sampled_end == closer[0] or only_ends_turn:
        return np.concatenate([ids, new_ids[closer_at + 1 :]])
    # The closer also says who speaks next, and the model guessed wrong. The prompt branches before that guess.
    return np.concatenate([ids[:-1], new_ids[closer_at:]])


def _shows(text: str, part: str) -> bool:
    """Whether a rendered text has a part of a message. Templates trim and indent what they keep."""
    return part.strip() in text or "".join(part.split()) in "".join(unescape(text).split())
