"""Picks the few messages of a long conversation that show what a template does with the next ones.

Templates treat a message by its kind, by its neighbours, and by whether some kind comes before or after it. So of the
rounds that look alike, the first and the last stand for all. `history` checks that against the whole conversation.
"""

import itertools
import re
import zlib
from collections.abc import Hashable, Sequence

import msgspec

from rollout.chat.messages import Message

RECENT_ROUNDS = 2
# An excerpt is shortened once it ends in this many consecutive messages.
MAX_RECENT_MESSAGES = 12
# Enough to name a message's neighbours, and to tell odd from even.
LARGEST_LOCAL_NUMBER = 2
# Such as </think>, [THINK] and /nothink.
_TAG = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]|/[a-z_]{4,}")


class TextPrefix(msgspec.Struct, frozen=True, gc=False):
    """Recognises a text at the start of a longer one, without keeping it."""

    length: int = 0
    checksum: int = 0

    def then(self, text: str) -> "TextPrefix":
        return TextPrefix(self.length + len(text), zlib.crc32(text.encode(errors="surrogatepass"), self.checksum))

    def starts(self, text: str) -> bool:
        return self == TextPrefix().then(text[: self.length])


class Excerpt(msgspec.Struct, frozen=True, gc=False):
    """The messages at the positions `kept`, and all from `recent` on. By default, that is the whole conversation."""

    kept: tuple[int, ...] = ()
    recent: int = 0

    @property
    def omitted(self) -> int:
        return self.recent - len(self.kept)

    def of(self, messages: list[Message]) -> list[Message]:
        return [*map(messages.__getitem__, self.kept), *messages[self.recent :]]

    def shortened(self, messages: list[Message], tags: Sequence[str]) -> "Excerpt":
        """Leaves out further rounds, once there are enough. A round is a reply with the messages that answer it."""
        if len(messages) - self.recent < MAX_RECENT_MESSAGES:
            return self
        rounds: list[list[int]] = [[]]
        for index in itertools.chain(self.kept, range(self.recent, len(messages))):
            if messages[index]["role"] == "assistant":
                rounds.append([])
            rounds[-1].append(index)
        alike: dict[Hashable, list[list[int]]] = {}
        for indices in rounds[:-RECENT_ROUNDS]:
            alike.setdefault(tuple(_kind(messages[index], tags) for index in indices), []).append(indices)
        kept = {index for same in alike.values() for index in (*same[0], *same[-1])}
        return Excerpt(tuple(sorted(kept)), rounds[-RECENT_ROUNDS][0]) if kept else self


def tags_in(source: str) -> list[str]:
    """The texts that a template may look for in a message."""
    return sorted(set(_TAG.findall(source)))


def may_count(source: str) -> bool:
    """Whether a template has a number by which it could, say, keep only the last ten results.

    Macros format one value, and so do not see how long the conversation is.
    """
    import jinja2

    words = (
        (kind, text) for _, kind, text in jinja2.Environment().lex(source) if kind not in ("whitespace", "operator")
    )
    open_macros = 0
    for (before_kind, before), (kind, text) in itertools.pairwise(words):
        if before_kind == "block_begin":
            open_macros += (text == "macro") - (text == "endmacro")
        is_number = kind == "float" or (kind == "integer" and int(text, 0) > LARGEST_LOCAL_NUMBER)
        if is_number and not open_macros and before != "indent":
            return True
    return False


def _kind(message: Message, tags: Sequence[str]) -> Hashable:
    content, reasoning = message["content"], message.get("reasoning_content", "")
    found = tuple((tag, content.startswith(tag), content.endswith(tag)) for tag in tags if tag in content)
    calls = len(message.get("tool_calls", ()))
    return message["role"], frozenset(message), bool(content), content.isspace(), reasoning.isspace(), calls, found
