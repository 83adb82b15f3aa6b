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
    """A reply's reasoning, and the rest of it. `is_cut` says that the reply ended inside a thought."""

    reasoning: str | None
    rest: str
    is_cut: bool = False


def open_thought(prompt: str) -> Tags | None:
    """The tags of the thought that a prompt opens at its very end, if it does."""
    end = prompt[-64:].rstrip()
    return next((tags for tags in TAGS if end.endswith(tags.opening)), None)


def split_reasoning(text: str, opened: Tags | None = None, call_opening: re.Pattern[str] | None = None) -> Thought:
    """Takes the thoughts out of a reply. Tags in a tool call, or after one, are ordinary text."""
    text = opened.opening + text if opened else text
    thoughts: list[str] = []
    rest, position = "", 0
    for tag in _TAG.finditer(text):
        if tag.start() < position or tag[1]:
            continue
        if call_opening and call_opening.search(text, position, tag.start()):
            break
        before, tags = text[position : tag.start()], _BY_OPENING.get(tag[0])
        if tags is None:
            # The prompt opened this thought, or the model left the opening tag out.
            if not thoughts:
                thoughts, position = [before], tag.end()
            continue
        end = text.find(tags.closing, tag.end())
        if end < 0:
            return Thought(_joined([*thoughts, text[tag.end() :]]), "", is_cut=True)
        thoughts.append(text[tag.end() : end])
        rest, position = rest + before, end + len(tags.closing)
    return Thought(_joined(thoughts), (rest + text[position:]).strip()) if thoughts else Thought(None, text)


def _joined(thoughts: list[str]) -> str:
    return "\n\n".join(thought.strip() for thought in thoughts).strip()
