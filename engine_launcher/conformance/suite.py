"""The conformance tests, which every engine must pass."""

import asyncio
import itertools
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, ClassVar

import numpy as np
import pytest
from numpy.testing import assert_allclose

from engine_launcher.conformance.models import CONTEXT, END, VOCAB_SIZE, Reference, build_model, build_tokenizer
from rollout import BlockingClient, Client, Completion, RolloutError, Sampling, Session, Task
from rollout.blocking import examine_blocking
from rollout.client.core import AnyClient, core_of
from rollout.dialects import Dialect, Request

PROMPT = list(range(40, 60))
# Some engines refuse prompts that come nearer to the end of the context.
CONTEXT_MARGIN = 8
OPTIONS = [{}, {"encoding": "pairs"}, {"text": "local"}, {"flush_tokens": 3}]


def dialect_of(client: AnyClient) -> Dialect:
    return core_of(client).pool.replicas[0].dialect


def generate_all(client: BlockingClient, prompts: Sequence[list[int]], sampling: Sampling) -> list[Completion]:
    with ThreadPoolExecutor(len(prompts)) as pool:
        return list(pool.map(client.generate, prompts, itertools.repeat(sampling)))


class EngineConformance:
    """The conformance tests for one engine.

    Subclass it as `class TestMyEngine`, and add a class-scoped fixture `engines(model)`. That fixture serves the
    folder `model` in float32 on one engine, and yields its URL or its `Fleet`.
    """

    client_options: ClassVar[dict[str, Any]] = {}
    tolerance: ClassVar[float] = 1e-3

    @pytest.fixture(scope="class")
    @classmethod
    def model(cls, tmp_path_factory: pytest.TempPathFactory) -> str:
        return build_model(tmp_path_factory.mktemp("model"))

    @pytest.fixture(scope="class")
    @classmethod
    def next_model(cls, tmp_path_factory: pytest.TempPathFactory) -> str:
        return build_model(tmp_path_factory.mktemp("next-model"), seed=1)

    @pytest.fixture
    def client(self, engines: Any, model: str, request: pytest.FixtureRequest) -> Iterator[BlockingClient]:
        with BlockingClient(engines, model=model, **self.client_options, **getattr(request, "param", {})) as client:
            yield client

    @pytest.fixture
    def updating_client(self, client: BlockingClient, model: str) -> Iterator[BlockingClient]:
        if type(dialect_of(client)).load_weights is Dialect.load_weights:
            pytest.skip("the dialect does not update weights")
        yield client
        client.load_weights(model, 0)

    def assert_text(self, completion: Completion, token_ids: Sequence[int]) -> None:
        # An unfinished character at the very end may be left out.
        expected = build_tokenizer().decode(token_ids, skip_special_tokens=True)
        assert completion.text.rstrip("\ufffd") == expected.rstrip("\ufffd")

    @pytest.mark.parametrize("temperature", [1.0, 0.7])
    @pytest.mark.parametrize("client", OPTIONS, ids=str, indirect=True)
    def test_logprobs_and_text_match_transformers(self, client: BlockingClient, model: str, temperature: float) -> None:
        prompts, reference = [PROMPT[: 1 + 3 * index] for index in range(6)], Reference(model)
        outs = generate_all(client, prompts, Sampling(max_tokens=24, temperature=temperature, ignore_eos=True))
        for prompt, out in zip(prompts, outs, strict=True):
            assert (len(out.token_ids), out.finish_reason) == (24, "length")
            expected = reference.of_reply(prompt, out.token_ids.tolist(), temperature)
            assert_allclose(out.logprobs, expected, atol=self.tolerance)
            self.assert_text(out, out.token_ids.tolist())
        assert client.counters.retries == client.counters.compact_fallbacks == 0

    def test_the_end_token_stays_in_the_ids_and_out_of_the_text(self, client: BlockingClient, model: str) -> None:
        reference = Reference(model)
        prompts = [list(pair) for pair in itertools.product(range(40, 100), range(3, VOCAB_SIZE, 3))]
        prompt = next(prompt for prompt in prompts if reference.distributions(prompt)[-1].argmax() == END)
        out = client.generate(prompt, Sampling(max_tokens=4, temperature=0))
        assert (out.token_ids.tolist(), out.text, out.finish_reason) == ([END], "", "stop")
        assert_allclose(out.logprobs, reference.of_reply(prompt, [END]), atol=self.tolerance)
        assert len(client.generate(prompt, Sampling(max_tokens=4, temperature=0, ignore_eos=True)).token_ids) == 4

    @pytest.mark.parametrize("client", OPTIONS, ids=str, indirect=True)
    def test_stops_stay_in_the_ids_and_out_of_the_text(self, client: BlockingClient) -> None:
        prompt, ids, stop = self._find_stop_inside_a_token(client)
        # The last token may also be the last that is allowed.
        for max_tokens in (len(ids) + 5, len(ids)):
            out = client.generate(prompt, Sampling(max_tokens=max_tokens, temperature=0, stop=("never", stop)))
            assert (out.token_ids.tolist(), len(out.logprobs), out.finish_reason) == (ids, len(ids), "stop")
            assert out.text == build_tokenizer().decode(ids[:-1], skip_special_tokens=True)[:-1]

            # Of two strings that one token completes, the one that ends first counts.
            longer = build_tokenizer().decode(ids[-1])
            if longer not in out.text + stop[0]:
                both = client.generate(prompt, Sampling(max_tokens=max_tokens, temperature=0, stop=(longer, stop)))
                assert (both.token_ids.tolist(), both.text) == (ids, out.text)

            out = client.generate(prompt, Sampling(max_tokens=max_tokens, temperature=0, stop_token_ids=(ids[-1],)))
            assert (out.token_ids.tolist(), out.finish_reason) == (ids, "stop")
            self.assert_text(out, ids[:-1])

    def _find_stop_inside_a_token(self, client: BlockingClient) -> tuple[list[int], list[int], str]:
        """A prompt, its greedy ids, and a string that starts in the last but one and ends inside the last."""
        tokenizer = build_tokenizer()
        for prompt in ([first, *PROMPT] for first in range(3, VOCAB_SIZE)):
            ids = client.generate(prompt, Sampling(max_tokens=16, temperature=0)).token_ids.tolist()
            for end in range(5, len(ids)):
                before, last = tokenizer.decode(ids[:end], skip_special_tokens=True), tokenizer.decode(ids[end])
                stop = before[-1:] + last[:1]
                is_new = ids[end] > END and ids[end] not in ids[:end] and stop not in before
                if is_new and len(last) > 1 and len(stop) == 2 and stop.isascii():
                    return prompt, ids[: end + 1], stop
        raise AssertionError("no greedy reply has a token of several characters")

    def test_the_context_ends_a_completion_and_refuses_a_longer_prompt(self, client: BlockingClient) -> None:
        out = client.generate([50] * (CONTEXT - CONTEXT_MARGIN), Sampling(max_tokens=50, ignore_eos=True))
        assert (len(out.token_ids), out.finish_reason) == (CONTEXT_MARGIN, "length")
        with pytest.raises(RolloutError, match=r"context|length"):
            client.generate([50] * (CONTEXT + 1))

    def test_the_samples_of_a_large_seeded_batch_differ(self, client: BlockingClient) -> None:
        prompts = [[100 + index // 4] * 150 for index in range(64)]
        samplings = [Sampling(max_tokens=8, seed=seed, ignore_eos=True) for seed in range(64)]
        with ThreadPoolExecutor(64) as pool:
            assert len({out.token_ids.tobytes() for out in pool.map(client.generate, prompts, samplings)}) == 64

    @pytest.mark.parametrize("options", [{}, {"flush_tokens": 3}], ids=str)
    def test_an_aborted_generation_is_continued(self, engines: Any, model: str, options: dict[str, Any]) -> None:
        sampling = Sampling(max_tokens=200, ignore_eos=True)

        async def abort_until_continued() -> Completion:
            async with Client(engines, model=model, **self.client_options, **options) as client:
                dialect = dialect_of(client)
                if type(dialect).abort is Dialect.abort:
                    pytest.skip("the dialect does not abort")
                requests: list[Request] = []
                encode = dialect.encode

                def record(request: Request) -> bytes:
                    requests.append(request)
                    return encode(request)

                dialect.encode = record  # type: ignore[method-assign]
                for delay in np.geomspace(0.02, 2, 12):
                    call = asyncio.create_task(client.generate(PROMPT, sampling))
                    await asyncio.sleep(delay)
                    await dialect.abort(requests[-1].id)
                    out = await call
                    if len(requests[-1].token_ids) > len(PROMPT):
                        return out
            raise AssertionError("no abort ever interrupted a generation and kept its tokens")

        out = asyncio.run(abort_until_continued())
        assert (len(out.token_ids), out.finish_reason) == (200, "length")
        assert_allclose(out.logprobs, Reference(model).of_reply(PROMPT, out.token_ids.tolist()), atol=self.tolerance)

    @pytest.mark.parametrize("client", [{"flush_tokens": 7, "split_requests": True}], ids=str, indirect=True)
    def test_a_generation_in_parts_is_whole(self, client: BlockingClient, model: str) -> None:
        out = client.generate(PROMPT, Sampling(max_tokens=30, ignore_eos=True))
        assert (len(out.token_ids), out.finish_reason, client.counters.cut_short) == (30, "length", 0)
        assert client.counters.requests == (1 if dialect_of(client).flushes else 5)
        assert_allclose(out.logprobs, Reference(model).of_reply(PROMPT, out.token_ids.tolist()), atol=self.tolerance)
        self.assert_text(out, out.token_ids.tolist())

    def test_a_conversation_is_one_row_with_only_its_sampled_tokens_unmasked(
        self, client: BlockingClient, model: str
    ) -> None:
        sampled: list[int] = []

        async def agent(session: Session, task: Task) -> None:
            messages: list[dict[str, Any]] = []
            for question in ("one", "what is two", "three"):
                messages.append({"role": "user", "content": question})
                reply = await session.chat_turn(messages, None, Sampling(max_tokens=12, temperature=0.7))
                messages.append(reply.message)
                sampled.extend(reply.completion.token_ids.tolist())

        ((episode,),) = client.collect(agent, [{}])
        (row,) = episode.rows
        assert row.token_ids[row.loss_mask].tolist() == sampled and len(row.turn_ends) == 3
        expected = Reference(model)(row.token_ids, 0.7)[row.loss_mask[1:]]
        assert_allclose(row.logprobs[row.loss_mask], expected, atol=self.tolerance)

    @pytest.mark.parametrize(("start", "top_k"), [(1, 0), (1, 1), (150, 5)])
    def test_scores_match_transformers(self, client: BlockingClient, model: str, start: int, top_k: int) -> None:
        if not core_of(client).can_score:
            pytest.skip("the dialect does not score")
        ids, reference = np.random.default_rng(0).integers(VOCAB_SIZE - 40, size=200).tolist(), Reference(model)
        ids[160:162] = 0, VOCAB_SIZE - 1
        # A cached prefix must not hide positions.
        client.generate(ids, Sampling(max_tokens=1))
        scores = client.score(ids, start=start, top_k=top_k)
        best = reference.distributions(ids)[start - 1 : -1].topk(top_k)
        assert_allclose(scores.logprobs, reference(ids)[start - 1 :], atol=self.tolerance)
        assert_allclose(scores.top_logprobs, best.values, atol=self.tolerance)
        assert scores.top_token_ids.tolist() == best.indices.tolist()

    def test_the_doctor_finds_nothing(self, client: BlockingClient) -> None:
        findings = examine_blocking(client, tolerance=self.tolerance)
        assert [finding for finding in findings if finding.status == "fail"] == []

    @pytest.mark.parametrize("client", [{}, {"flush_tokens": 7}], ids=str, indirect=True)
    def test_an_update_reaches_cached_prompts_and_running_requests(
        self, updating_client: BlockingClient, model: str, next_model: str
    ) -> None:
        client, prompt, references = updating_client, PROMPT * 7, [Reference(model), Reference(next_model)]
        outs: list[Completion] = []
        updating = True

        def generate_while_updating() -> None:
            while updating:
                outs.append(client.generate(prompt, Sampling(max_tokens=100, ignore_eos=True)))

        with ThreadPoolExecutor(3) as pool:
            calls = [pool.submit(generate_while_updating) for _ in range(3)]
            try:
                for version in (1, 2, 3):
                    # So that the update finds requests that have tokens.
                    client.generate(prompt, Sampling(max_tokens=10))
                    folder, check = [model, next_model][version % 2], references[version % 2]
                    assert client.load_weights(folder, version, check=check, tolerance=self.tolerance).verified
            finally:
                updating = False
            for call in calls:
                call.result()
        assert any(len(out.version_spans) > 1 for out in outs)
        for out in outs:
            for version, start, end in out.version_spans:
                expected = references[version % 2].of_reply(prompt, out.token_ids.tolist())
                assert_allclose(out.logprobs[start:end], expected[start:end], atol=self.tolerance)

    def test_weights_that_are_not_the_trainers_are_caught(
        self, updating_client: BlockingClient, model: str, next_model: str
    ) -> None:
        with pytest.raises(RolloutError, match="differ from the trainer's"):
            updating_client.load_weights(next_model, 1, check=Reference(model))
