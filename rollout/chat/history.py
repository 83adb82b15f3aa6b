"""Turns messages into a prompt that continues an earlier turn's ids, wherever the conversation still has that turn.

The ids of earlier turns are never rebuilt from text. Only the new messages are tokenized, with the joining text
that the chat template puts around them. If the agent or the template has changed what came before, the prompt is
the template's own, from scratch.
"""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from rollout.chat.messages import Message, same_message
from rollout.errors import InputError
from rollout.model import Model
from rollout.records import Completion, TokenIds

Schemas = list[dict[str, Any]] | None
# Stands for a reply, so that what the template writes after one can be found.
MARKER = "RolloutReplyMarker7f3a"


class TextPrefix(NamedTuple):
    """Recognises a text at the start of a longer one, without keeping it."""

    length: int
    digest: bytes

    @classmethod
    def of(cls, text: str) -> "TextPrefix":
        return cls(len(text), hashlib.sha256(text.encode(errors="surrogatepass")).digest())

    def starts(self, text: str) -> bool:
        return self == self.of(text[: self.length])


@dataclass(frozen=True, eq=False)
class Exchange:
    """One chat turn. `messages` end with the model's, and its ids are the first `end` of the session's `row`."""

    messages: list[Message]
    prompt: TextPrefix
    completion: Completion
    row: int
    end: int


class Prompt(NamedTuple):
    token_ids: TokenIds
    text: str
    # Equal to those given, but shared with earlier turns.
    messages: list[Message]


def build_prompt(
    model: Model, messages: list[Message], tools: Schemas, earlier: Sequence[Exchange], rows: Sequence[TokenIds]
) -> Prompt:
    text = model.render(messages, tools)
    for exchange in _in_history(earlier, messages):
        count = len(exchange.messages)
        if exchange.prompt.starts(text) and (new_ids := _new_ids(model, exchange, messages, tools, text)) is not None:
            token_ids = np.concatenate([rows[exchange.row][: exchange.end], new_ids])
            return Prompt(token_ids, text, [*exchange.messages, *messages[count:]])
    return Prompt(model.encode(text), text, messages)


def _in_history(earlier: Sequence[Exchange], messages: list[Message]) -> Iterator[Exchange]:
    """The exchanges that `messages` continue: the longest first, and among equals the latest."""
    for exchange in sorted(earlier, key=lambda exchange: len(exchange.messages))[::-1]:
        count = len(exchange.messages)
        if (
            count < len(messages)
            and same_message(exchange.messages[-1], messages[count - 1])
            and all(map(same_message, exchange.messages, messages))
        ):
            yield exchange


def _new_ids(model: Model, exchange: Exchange, messages: list[Message], tools: Schemas, text: str) -> TokenIds | None:
    """The ids that follow the exchange's last sampled one, or None if the template does not keep its reply."""
    count, reply = len(exchange.messages), exchange.messages[-1]
    rest = text[exchange.prompt.length :]
    closer, after = _split_closer(model, _text_after_reply(model, messages, count - 1, tools) or "")
    if not (closer or after) or not rest.endswith(after):
        return None
    shown = _without_whitespace(rest[: len(rest) - len(after)])
    if not all(_without_whitespace(reply.get(part, "")) in shown for part in ("content", "reasoning_content")):
        return None
    ids = model.encode(closer + after)
    ended_by_itself = (
        exchange.completion.finish_reason == "stop" and int(exchange.completion.token_ids[-1]) in model.special_ids
    )
    if not (closer and ended_by_itself):
        return ids
    # The model's own end token stands for the template's. It was encoded too, for the sake of what follows it.
    closer_at = next(position for position, token_id in enumerate(ids) if int(token_id) in model.special_ids)
    return ids[closer_at + 1 :]


def _text_after_reply(model: Model, messages: list[Message], index: int, tools: Schemas) -> str | None:
    marked = [*messages[:index], {"role": "assistant", "content": MARKER}, *messages[index + 1 :]]
    try:
        _, found, after = model.render(marked, tools).partition(MARKER)
    # Some templates refuse a tool's result that follows no call.
    except InputError:
        return None
    return after if found else None


def _split_closer(model: Model, text: str) -> tuple[str, str]:
    """The special token that ends a turn, if `text` starts with one, and the rest."""
    start = len(text) - len(text.lstrip())
    length = max((len(token) for token in model.special_tokens if text.startswith(token, start)), default=-start)
    return text[: start + length], text[start + length :]


def _without_whitespace(text: str) -> str:
    """Removes all whitespace for a comparison, since templates trim and indent what they keep."""
    return "".join(text.split())
