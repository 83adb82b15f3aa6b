"""A text that cannot fit the context is refused before it is all tokenized, and one that fits never is."""

import pytest
from tokenizers import AddedToken, Tokenizer, models, normalizers
from transformers import PreTrainedTokenizerFast

from rollout import ContextFullError, single_turn, tool_loop
from rollout.client.core import core_of
from rollout.model import Model
from tests.rollout.chat.test_history import user
from tests.rollout.chat.test_tools import call
from tests.rollout.episodes.test_full_context import by_sdk

HUGE = "long " * 1_600_000


def read_page() -> str:
    """Returns a page."""
    return HUGE


@pytest.fixture
async def engine(scripted, monkeypatch):
    """Its `tokenized` gets the length of each text that the tokenizer is given."""
    engine = await scripted(context=1000)
    encode, engine.tokenized = engine.tokenizer.encode, []

    def counted(text, **options):
        engine.tokenized.append(len(text))
        return encode(text, **options)

    monkeypatch.setattr(engine.tokenizer, "encode", counted)
    return engine


@pytest.mark.parametrize(
    "agent",
    [
        lambda session, task: session.chat([user(HUGE)]),
        lambda session, task: session.generate(HUGE),
        lambda session, task: session.generate([user(HUGE)]),
        lambda session, task: by_sdk(session, [user(HUGE)]),
        single_turn(None),
    ],
)
async def test_a_huge_prompt_ends_the_episode_as_any_that_is_too_long(engine, agent):
    episode = await engine.play(agent, {"prompt": HUGE})
    assert episode.stop_reason == "context" and "the prompt has over 999 tokens" in episode.error
    assert 0 < sum(engine.tokenized) < 50_000


async def test_a_huge_result_of_a_tool_keeps_the_turns_before_it(engine):
    engine.say(call("read_page"))
    episode = await engine.play(tool_loop(lambda task, chat: 1, [read_page]))
    assert (episode.stop_reason, episode.reward, len(episode.rows)) == ("context", 1, 1)
    assert sum(engine.tokenized) < 50_000


async def test_the_client_refuses_to_generate_from_it_but_still_counts_its_tokens(engine):
    for prompt in (HUGE, [user(f"<|im_end|>{HUGE}")]):
        with pytest.raises(ContextFullError, match="over 999 tokens"):
            await engine.client.generate(prompt)
    assert len(await engine.client.encode(HUGE[:50_000])) > core_of(engine.client).longest_prompt


@pytest.mark.parametrize(
    "text",
    ["a" * 256 * 100, "x" * 10**6 + "b", " " * 10**6 + "<mask>", "b" * 99 + "x" * 10**6],
    ids=["long tokens", "removed", "stripped", "dense at first"],
)
def test_a_text_of_any_length_that_fits_is_not_refused(tmp_path, text):
    runs = ["a" * 2**power for power in range(9)]
    vocabulary = {piece: index for index, piece in enumerate([*runs, "b", " "])}
    core = Tokenizer(models.BPE(vocabulary, [(run, run) for run in runs[:-1]]))
    core.normalizer = normalizers.Replace("x", "")
    core.add_special_tokens([AddedToken("<mask>", lstrip=True)])
    PreTrainedTokenizerFast(tokenizer_object=core).save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text('{"model_type": "bert-generation", "vocab_size": 16}')
    model = Model(str(tmp_path))
    model.refuse_overlong(text, 100)
    assert len(model.encode(text)) <= 100
