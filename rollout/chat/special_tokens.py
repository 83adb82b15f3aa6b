"""Keeps a special token apart from text that only spells it, in prompts and in replies.

In the text that templates and parsers work on, a real token is its spelling, and a mere spelling is escaped: it has
a mark after its first character.
"""

import functools
import itertools
import json
import logging
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from rollout.detokenize import before_stop, decode_after
from rollout.model import Model
from rollout.records import Completion, TokenIds

# A noncharacter, which Unicode sets aside for a program's internal use.
MARK = "\ufdea"
_MARK_IN_ASCII = re.compile(r"(.)\\ufdea(?=(.{1,80}))")
# DeepSeek's tokenizers do not flag the tokens that start a turn as special.
_BARRED = re.compile(r"<\S*[|｜]\S*>")

log = logging.getLogger(__name__)


def unescape(text: str) -> str:
    return text.replace(MARK, "")


class SpecialTokens:
    """A tokenizer's special tokens, and its other added tokens of the form `<|...|>`."""

    def __init__(self, model: Model) -> None:
        self._model = model
        added = model.tokenizer.added_tokens_decoder
        self.spellings: dict[int, str] = {
            token_id: token.content
            for token_id, token in added.items()
            if len(token.content) > 1 and (token.special or _BARRED.fullmatch(token.content))
        }
        self.added_ids = frozenset(added)
        self.pattern = _any_of(list(self.spellings.values()))
        self._hidden = {token.content for token in added.values() if token.special}
        self._is_special = np.zeros(max(model.vocab_size, max(added, default=0) + 1), bool)
        self._is_special[list(self.spellings)] = True
        self._has_warned = False

    def escape(self, value: Any) -> Any:
        """Escapes every spelling in a text, or in all the texts of a JSON value."""
        if isinstance(value, str):
            count = 1
            # One token's spelling may hold another's.
            while count:
                value, count = self.pattern.subn(lambda token: token[0][0] + MARK + token[0][1:], value)
            return value
        if isinstance(value, Mapping):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        return [self.escape(item) for item in value] if isinstance(value, list | tuple) else value

    def restore_marks(self, text: str) -> str:
        """Undoes what a template does to a mark when it writes a value as Python or as ASCII JSON."""
        if "\\ufdea" not in text:
            return text
        return _MARK_IN_ASCII.sub(lambda at: at[1] + MARK if self.pattern.match(at[1] + at[2]) else at[0], text)

    def encode(self, text: str, limit: int | None = None) -> TokenIds:
        """The ids of a text, in which escaped spellings are ordinary text. One far over `limit` is refused."""
        if MARK not in text:
            self._model.refuse_overlong(text, limit)
            return self._model.encode(text)
        if not self._has_warned:
            self._has_warned = True
            at = text.index(MARK) - 1
            token = self.pattern.match(unescape(text[at : at + 200]))
            log.warning(
                "A message spells out the special token %s. It stays plain text, as will any other. "
                "If you mean the tokens, set allow_special_tokens",
                token[0] if token else "of this model",
            )
        self._model.refuse_overlong(text, limit, self._encode_escaped)
        return self._model.checked_ids(self._encode_escaped(text))

    def decode(self, completion: Completion, context: Sequence[int], stops: Sequence[str]) -> tuple[str, str]:
        """A reply with its special tokens, and apart from it the special token that ended it, if one did."""
        ids, has_stopped = completion.token_ids, completion.finish_reason == "stop"
        end_token = self.spellings.get(int(ids[-1]), "") if has_stopped and len(ids) else ""
        ids = ids[:-1] if end_token else ids
        positions = np.flatnonzero(self._is_special[ids]).tolist()
        if not positions:
            return self.escape(completion.text), end_token
        body, text, start = ids.tolist(), "", 0

        def decode_until(end: int) -> str:
            # Any ordinary token shows the tokenizer that this is not the start of a text.
            return decode_after(self._model.tokenizer, self._ordinary_ids if start else context, body[start:end])

        for position in positions:
            text += self.escape(decode_until(position)) + self.spellings[body[position]]
            start = position + 1
        last = decode_until(len(body))
        if (cut := before_stop(last, stops)) == last and has_stopped and not end_token:
            cut = decode_until(len(body) - 1)
        return text + self.escape(cut), end_token

    def as_plain_text(self, text: str) -> str:
        """A part of a reply as `Completion.text` would have it: without special tokens or marks."""
        return unescape(self.pattern.sub(lambda token: "" if token[0] in self._hidden else token[0], text))

    @functools.cached_property
    def _ordinary_ids(self) -> list[int]:
        return list(self._model.encode("a").tolist())

    @functools.cached_property
    def _encode_escaped(self) -> Callable[[str], list[int]]:
        from tokenizers import Tokenizer, models

        tokenizer = self._model.tokenizer
        backend = getattr(tokenizer, "backend_tokenizer", None)
        # Other kinds of model may find a special token in their own vocabulary, unless they never see it whole.
        if backend is None or not isinstance(backend.model, models.BPE):
            return lambda text: [
                i for part in text.split(MARK) for i in tokenizer.encode(part, add_special_tokens=False)
            ]
        # This copy removes the marks after it has looked for added tokens, and so splits the text as any other.
        state = json.loads(backend.to_str())
        remove_marks = {"type": "Replace", "pattern": {"String": MARK}, "content": ""}
        state["normalizer"] = {"type": "Sequence", "normalizers": [remove_marks, *filter(None, [state["normalizer"]])]}
        for token in state["added_tokens"]:
            token["normalized"] &= token["id"] not in self.spellings
        copy = Tokenizer.from_str(json.dumps(state))
        return lambda text: list(copy.encode(text, add_special_tokens=False).ids)


def _any_of(tokens: list[str]) -> re.Pattern[str]:
    """Matches the longest token. They are grouped by their start, since a model may have a thousand."""
    groups = itertools.groupby(sorted(tokens, key=lambda token: (token[:2], -len(token))), lambda token: token[:2])
    branches = (f"{re.escape(start)}(?:{'|'.join(re.escape(token[2:]) for token in group)})" for start, group in groups)
    return re.compile("|".join(branches) or "(?!)")
