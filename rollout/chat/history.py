"""Turns messages into a prompt that continues an earlier turn's ids, wherever the conversation still has that turn.

The ids of earlier turns are never rebuilt from text. Only the new messages are tokenized, with the joining text
that the chat template puts around them. If the agent or the template has changed what came before, the prompt is
the template's own, from scratch.
"""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from rollout.chat.messages import Message, is_prefill, same_message
from rollout.chat.replies import PromptEnd
from rollout.chat.special_tokens import unescape
from rollout.chat.template import MARKER, OTHER_MARKER, ChatTemplate, Variables
from rollout.chat.tools import Schemas
from rollout.detokenize import CONTEXT_TOKENS
from rollout.errors import TemplateError
from rollout.reasoning import Tags, open_thought
from rollout.records import Completion, TokenIds


class TextPrefix(NamedTuple):
    """Recognises a text at the start of a longer one, without keeping it."""

    length: int
    digest: bytes

    @classmethod
    def of(cls, text: str) -> "TextPrefix":
        return cls(len(text), hashlib.sha256(text.encode(errors="surrogatepass")).digest())

    def starts(self, text: str) -> bool:
        return self == self.of(text[: self.length])


class ChatPrompt(NamedTuple):
    """A turn's prompt. `messages` are equal to those given, but shared with earlier turns, and without `prefill`."""

    token_ids: TokenIds
    text: str
    messages: list[Message]
    tools: Schemas
    prefill: Message | None
    thought: Tags | None

    @property
    def end(self) -> PromptEnd:
        return PromptEnd(self.text, self.token_ids[-CONTEXT_TOKENS:].tolist(), self.thought)


@dataclass(frozen=True, eq=False)
class Exchange:
    """One chat turn, whose ids are the first `end` of the session's `row`.

    `messages` end with the model's whole turn. That is `reply`, after `prefill` if the prompt had one.
    """

    messages: list[Message]
    prefill: Message | None
    reply: Message
    prompt: TextPrefix
    completion: Completion
    row: int
    end: int

    @classmethod
    def of(cls, prompt: ChatPrompt, reply: Message, completion: Completion, row: int) -> "Exchange":
        whole = _after_prefill(prompt.prefill, reply, prompt.thought) if prompt.prefill else reply
        end = len(prompt.token_ids) + len(completion.token_ids)
        return cls([*prompt.messages, whole], prompt.prefill, reply, TextPrefix.of(prompt.text), completion, row, end)


def build_prompt(
    template: ChatTemplate,
    messages: list[Message],
    tools: Schemas,
    variables: Variables,
    may_continue: bool,
    earlier: Sequence[Exchange],
    rows: Sequence[TokenIds],
) -> ChatPrompt:
    messages = _with_prefills_joined(messages, earlier)
    candidates = _in_history(earlier, messages)
    # The model's own finished reply is not a prefill, even at the end.
    continues = may_continue and len(messages) > 1 and is_prefill(messages[-1])
    continues = continues and not any(_has(messages, exchange, whole=True) for exchange in earlier)

    def render(messages: list[Message]) -> str:
        return template.render(messages, tools, variables, "continue" if continues else "new turn")

    text = render(messages)
    for exchange in candidates:
        if exchange.prompt.starts(text) and (joint := _joint(template, exchange, messages, render, text)):
            token_ids = _extended(template, rows[exchange.row][: exchange.end], exchange.completion, joint)
            messages = [*exchange.messages, *messages[len(exchange.messages) :]]
            break
    else:
        token_ids = template.tokens.encode(text)
    if not continues:
        return ChatPrompt(token_ids, text, messages, tools, None, open_thought(text))
    thought = template.thought_left_open(messages[-1]) or open_thought(text)
    return ChatPrompt(token_ids, text, messages[:-1], tools, messages[-1], thought)


def _after_prefill(prefill: Message, reply: Message, thought: Tags | None) -> Message:
    if thought and thought.closing not in reply["content"]:
        before, _, start = prefill["content"].rpartition(thought.opening)
        reasoning = f"{prefill.get('reasoning_content', start).strip()} {reply.get('reasoning_content', '')}"
        return reply | {"content": before.lstrip() + reply["content"], "reasoning_content": reasoning.strip()}
    return prefill | reply | {"content": prefill["content"] + reply["content"]}


def _with_prefills_joined(messages: list[Message], earlier: Sequence[Exchange]) -> list[Message]:
    """Makes one turn of each prefill and its reply, which agents hand back as two messages."""
    for exchange in earlier:
        at = len(exchange.messages) - 1
        pair = [exchange.prefill, exchange.reply] if exchange.prefill else []
        if pair and len(messages) > at + 1 and all(map(same_message, pair, messages[at:])):
            messages = [*messages[:at], exchange.messages[-1], *messages[at + 2 :]]
    return messages


def _in_history(earlier: Sequence[Exchange], messages: list[Message]) -> Iterator[Exchange]:
    """The exchanges that `messages` continue: the longest first, and among equals the latest."""
    ordered = sorted(earlier, key=lambda exchange: len(exchange.messages))[::-1]
    return (exchange for exchange in ordered if _has(messages, exchange))


def _has(messages: list[Message], exchange: Exchange, whole: bool = False) -> bool:
    """Whether `messages` start with the exchange's, or with `whole` are the exchange's."""
    count = len(exchange.messages)
    return (
        (count == len(messages) if whole else count <= len(messages))
        and same_message(exchange.messages[-1], messages[count - 1])
        and all(map(same_message, exchange.messages, messages))
    )


def _joint(
    template: ChatTemplate,
    exchange: Exchange,
    messages: list[Message],
    render: Callable[[list[Message]], str],
    text: str,
) -> str | None:
    """What the template writes after a reply, from its end token on. None if it does not keep the reply."""
    reply, count = exchange.reply, len(exchange.messages)
    shown = _without_whitespace(unescape(text[exchange.prompt.length :]))
    if not all(_without_whitespace(reply.get(part, "")) in shown for part in ("content", "reasoning_content")):
        return None
    stand_in: Message = {"role": "assistant", "content": MARKER}
    if calls := reply.get("tool_calls"):
        # With the agent's ids for the calls, by which a template may match their results.
        *first, last = messages[count - 1]["tool_calls"]
        marked = last | {"function": last["function"] | {"arguments": {"text": MARKER}}}
        stand_in |= {"content": "", "tool_calls": [*first, marked]}
    # Even an empty thought has tags, which the template must keep.
    if has_thought := exchange.completion.reasoning is not None and template.reasoning_place is not None:
        stand_in["reasoning_content"] = OTHER_MARKER
    try:
        before, found, after = render([*messages[: count - 1], stand_in, *messages[count:]]).partition(MARKER)
    except TemplateError:
        return None
    if not found or (has_thought and OTHER_MARKER not in before):
        return None
    suffix = template.call_suffix if calls else ""
    return after[len(suffix) :] if after.startswith(suffix) else None


def _extended(template: ChatTemplate, ids: TokenIds, completion: Completion, joint: str) -> TokenIds:
    """Appends the joint to a turn's ids, with one token between them that ends the turn."""
    tokens, new_ids = template.tokens, template.tokens.encode(joint)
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


def _without_whitespace(text: str) -> str:
    """Removes all whitespace for a comparison, since templates trim and indent what they keep."""
    return "".join(text.split())
