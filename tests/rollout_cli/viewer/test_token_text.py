import pytest
from huggingface_hub import constants
from tokenizers import Tokenizer, decoders, models

from rollout_cli.viewer.token_text import TokenText, find_token_text
from tests.rollout_cli.viewer.runs import TOKENIZER, ids


def test_a_character_of_several_tokens_is_on_the_last():
    assert TokenText(TOKENIZER).pieces(ids("a🙂é").tolist(), set()) == ["a", None, None, None, "🙂", None, "é"]


def test_a_reply_cut_inside_a_character_does_not_spill_into_what_follows():
    assert TokenText(TOKENIZER).pieces([*ids("🙂").tolist()[:2], *ids("a").tolist()], {2}) == [None, "\ufffd", "a"]


def test_sentencepiece_keeps_its_spaces_and_byte_characters():
    tokenizer = Tokenizer(models.BPE({"▁a": 0, "▁b": 1, "<0xC3>": 2, "<0xA9>": 3}, [], byte_fallback=True))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    assert TokenText(tokenizer).pieces([0, 1, 2, 3, 2, 3, 0], set()) == ["a", " b", None, "é", None, "é", " a"]


@pytest.mark.parametrize("first", range(5))
def test_the_nearest_tokenizer_that_loads_is_used(tmp_path, monkeypatch, first):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    places = ["run", "run/checkpoints/step-000002", "some/model", "hub/models--some--model/snapshots/abc"]
    for index, place in enumerate(places):
        (tmp_path / place).mkdir(parents=True)
        text = Tokenizer(models.BPE({place: 0}, [])).to_str() if index >= first else "broken"
        (tmp_path / place / "tokenizer.json").write_text(text)
    (tmp_path / "hub/models--some--model/refs").mkdir()
    (tmp_path / "hub/models--some--model/refs/main").write_text("abc")
    found = find_token_text(tmp_path / "run", "some/model")
    assert (found.pieces([0], set()) if found else []) == places[first : first + 1]
