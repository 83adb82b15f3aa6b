"""The text of each token, from whichever copy of the run's tokenizer is on this machine."""

import functools
from collections.abc import Iterator, Sequence
from pathlib import Path

from tokenizers import Tokenizer

from rollout.runs.folder import TOKENIZER_FILE

INCOMPLETE = "\N{REPLACEMENT CHARACTER}"
# Bytes that are still no character after this many tokens never will be.
LONGEST_CLUSTER = 32


class TokenText:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._decode = functools.lru_cache(1 << 16)(lambda ids: tokenizer.decode(ids, skip_special_tokens=False))

    def pieces(self, token_ids: Sequence[int], breaks: set[int]) -> list[str | None]:
        """Each token's text, or None if it ends inside a character: the token that completes it has the text of all.

        No character spans a position in `breaks`.
        """
        pieces: list[str | None] = []
        before: tuple[int, ...] = ()
        cluster: tuple[int, ...] = ()
        for end, token_id in enumerate(token_ids, 1):
            cluster += (token_id,)
            # Decoded alone, a SentencePiece token loses its leading space.
            known, text = self._decode(before), self._decode(before + cluster)
            can_grow = end < len(token_ids) and end not in breaks and len(cluster) < LONGEST_CLUSTER
            if text.endswith(INCOMPLETE) and can_grow:
                pieces.append(None)
                continue
            pieces.append(text[len(known) :] if text.startswith(known) else self._decode(cluster))
            before, cluster = () if text.endswith(INCOMPLETE) else cluster, ()
        return pieces


def find_token_text(folder: Path, model: str | None) -> TokenText | None:
    for path in _tokenizer_files(folder, model):
        try:
            return TokenText(Tokenizer.from_file(str(path)))
        except Exception:  # The library raises nothing narrower, for a missing file or a broken one.
            continue
    return None


def _tokenizer_files(folder: Path, model: str | None) -> Iterator[Path]:
    yield folder / TOKENIZER_FILE
    yield from sorted(folder.glob(f"checkpoints/step-*/{TOKENIZER_FILE}"), reverse=True)
    if not model:
        return
    yield Path(model, TOKENIZER_FILE)

    from huggingface_hub import try_to_load_from_cache

    try:
        cached = try_to_load_from_cache(model, TOKENIZER_FILE)
    except (OSError, ValueError):
        return
    if isinstance(cached, str):
        yield Path(cached)
