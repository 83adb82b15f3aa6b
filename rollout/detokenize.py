"""Decodes a reply's text by one rule: its sampled ids, without special tokens, the end token or the stop string."""

import bisect
import os
from collections.abc import Sequence
from typing import Any

# Enough of the prompt for a tokenizer to see that the reply's first token is not the start of a text.
CONTEXT_TOKENS = 12


def decode_after(tokenizer: Any, context: Sequence[int], token_ids: Sequence[int]) -> str:
    """The text of `token_ids` where they follow `context`. Alone, some tokenizers drop a leading space."""

    def decode(ids: Sequence[int]) -> str:
        return str(tokenizer.decode(list(ids), skip_special_tokens=True, clean_up_tokenization_spaces=False))

    tail = context[-CONTEXT_TOKENS:]
    # Half a character at the start would make a byte-fallback tokenizer spoil all the bytes that follow it.
    while (before := decode(tail)).startswith("\ufffd"):
        tail = tail[1:]
    whole = decode([*tail, *token_ids])
    return whole[len(os.path.commonprefix([before, whole])) :]  # noqa: RUF071 - characters are meant


def find_stop(text: str, stops: Sequence[str]) -> tuple[int, str] | None:
    """The position of the stop string that ends first in `text`, and that string. Ties go to the first listed."""
    found = ((text.find(stop), stop) for stop in stops if stop in text)
    return min(found, key=lambda match: match[0] + len(match[1]), default=None)


def before_stop(text: str, stops: Sequence[str]) -> str:
    found = find_stop(text, stops)
    return text[: found[0]] if found else text


def cut_at_stop(
    tokenizer: Any, prompt: Sequence[int], token_ids: Sequence[int], stops: Sequence[str]
) -> tuple[int, str] | None:
    """How many of `token_ids` it takes to complete a stop string, and the text before that string."""

    def completes_stop(count: int) -> bool:
        return find_stop(decode_after(tokenizer, prompt, token_ids[:count]), stops) is not None

    if not stops or not completes_stop(len(token_ids)):
        return None
    count = bisect.bisect_left(range(len(token_ids)), True, key=completes_stop)
    text = decode_after(tokenizer, prompt, token_ids[:count])
    return count, before_stop(text, stops)
