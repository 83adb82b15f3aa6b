"""Replaces keys in text with a mark."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import quote

from rollout.redaction.keys import MIN_WORD_LENGTH, OWN_KEY, URL_USER, known_keys

MARK = "[redacted]"
_URL_PARAMETER = re.compile(
    r"""[?&](?:[\w-]{0,20}[_-])?(?:apikey|key|token|password|secret|sig|signature)=([^\s&#'"<>\\]+)""", re.IGNORECASE
)


class Redactor:
    """Removes the keys that are known when it is made.

    With `urls`, it also removes whatever looks like credentials in any URL. That is for errors, logs and settings:
    in a task or a reply, such a URL is more likely an example, and is data.
    """

    def __init__(self, *, urls: bool = True) -> None:
        self._urls = urls
        self._spellings = {spelling for key in known_keys() for spelling in _spellings(key)}

    def text(self, text: str) -> str:
        kept, position = [], 0
        for start, end in self.spans(text):
            kept.append(text[position:start])
            position = end
        return MARK.join([*kept, text[position:]])

    def data(self, value: Any) -> Any:
        """A copy of plain data without keys in its strings, the names in mappings included."""
        if isinstance(value, Mapping):
            return {self.data(name): self.data(item) for name, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.data(item) for item in value]
        return self.text(value) if isinstance(value, str) else value

    def spans(self, text: str) -> list[tuple[int, int]]:
        """Where the keys are, in order. Those that overlap are one span."""
        merged: list[tuple[int, int]] = []
        for start, end in sorted(self._find(text)):
            if merged and start < merged[-1][1]:
                merged[-1] = merged[-1][0], max(end, merged[-1][1])
            else:
                merged.append((start, end))
        return merged

    def _find(self, text: str) -> Iterator[tuple[int, int]]:
        for spelling in self._spellings:
            start = -1
            while (start := text.find(spelling, start + 1)) >= 0:
                yield start, start + len(spelling)
        yield from (match.span() for match in OWN_KEY.finditer(text))
        if self._urls:
            # A short name alone, as in ssh://git@host, is no secret.
            yield from (m.span(1) for m in URL_USER.finditer(text) if ":" in m[1] or len(m[1]) >= MIN_WORD_LENGTH)
            yield from (match.span(1) for match in _URL_PARAMETER.finditer(text))


def _spellings(key: str) -> set[str]:
    """A key as it is, and as a traceback, JSON or a URL would quote it."""
    quoted = (repr(key), ascii(key), json.dumps(key), json.dumps(key, ensure_ascii=False))
    return {key, quote(key, safe="", errors="replace"), *(text[1:-1] for text in quoted)}
