import pytest
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

from rollout.detokenize import before_stop, decode_after

WORD = 256


@pytest.fixture(scope="module")
def sentencepiece():
    """Like Llama 2's: unknown characters fall back to bytes, and a text's first space is dropped."""
    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)} | {"▁b": WORD}
    tokenizer = Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer)


def test_a_reply_keeps_its_leading_space(sentencepiece):
    assert decode_after(sentencepiece, [WORD], [WORD]) == " b"


@pytest.mark.parametrize("padding", ["", "a", "aa"])
def test_a_context_that_starts_inside_a_character_spoils_nothing(sentencepiece, padding):
    context = list(f"夏天热夏天热{padding}".encode())
    assert decode_after(sentencepiece, context, [*"了\n".encode(), WORD]) == "了\n b"


@pytest.mark.parametrize(("stops", "expected"), [(("abc", "b"), "xa"), (("c", "ab"), "x"), (("bc", "abc"), "xa")])
def test_the_stop_string_that_ends_first_counts(stops, expected):
    assert before_stop("xabc", stops) == expected
