"""Separates a reply's reasoning from its answer, by the tags that models put around a thought."""

import re
from typing import NamedTuple


class Tags(NamedTuple):
    opening: str
    closing: str


THINK = Tags("<think>", "</think>")
TAGS = (
    THINK,
    Tags("[THINK]", "[/THINK]"),
    Tags("<|channel>thought", "<channel|>"),
    Tags("<|channel|>analysis<|message|>", "<|end|>"),
)
_BY_OPENING = {tags.opening: tags for tags in TAGS}
# A quoted tag is being talked about.
_TAG = re.compile("|".join(map(re.escape, [*_BY_OPENING, THINK.closing])) + r"""|([`'"])</?think>\1""")


class Thought(NamedTuple):
    """A reply's reasoning, and the rest of it. If the reply ended inside a thought, `left_open` has its tags."""

    reasoning: str | None
    rest: str
    left_open: Tags | None = None


def open_thought(prompt: str) -> Tags | None:
    """The tags of the thought that a prompt opens at its very end, if it does."""
    end = prompt[-64:].rstrip()
    return next((tags for tags in TAGS if end.endswith(tags.opening)), None)


def split_reasoning(
    text: str, opened: Tags | None = None, call_opening: re.Pattern[str] | None = None, has_ended: bool = False
) -> Thought:
    """Takes the thoughts out of a reply. Tags in a tool call, or after one, are ordinary text.

    So is a tag within a line that is never closed, if the model `has_ended` the reply itself.
    """
    text = opened.opening + text if opened else text
    thoughts: list[str] = []
    rest, position, call_at = "", 0, -1
    for tag in _TAG.finditer(text):
        if tag.start() < position or tag[1]:
            continue
        if call_opening and call_at < position:
            call = call_opening.search(text, position)
            call_at = call.start() if call else len(text)
        if 0 <= call_at < tag.start():
            break
        tags = _BY_OPENING.get(tag[0])
        if tags is None:
            # The prompt opened this thought, or the model left the opening tag out.
            if not thoughts:
                thoughts, position = [text[: tag.start()]], tag.end()
            continue
        before, end = text[position : tag.start()], _thought_end(text, tags, tag.end())
        if end < 0 and has_ended and tags == THINK and before.rpartition("\n")[2].strip():
            break
        if end < 0:
            return Thought(_joined([*thoughts, text[tag.end() :]]), "", tags)
        thoughts.append(text[tag.end() : end])
        rest, position = rest + before, end + len(tags.closing)
    return Thought(_joined(thoughts), (rest + text[position:]).strip()) if thoughts else Thought(None, text)


def _thought_end(text: str, tags: Tags, start: int) -> int:
    """Where a thought closes, or -1. A quoted tag counts only if no other follows before the next thought."""
    if tags == THINK:
        unquoted = next((tag for tag in _TAG.finditer(text, start) if tag[0] in THINK), None)
        if unquoted and unquoted[0] == THINK.closing:
            return unquoted.start()
    return text.find(tags.closing, start)


def _joined(thoughts: list[str]) -> str:
    return "\n\n".join(thought.strip() for thought in thoughts).strip()
