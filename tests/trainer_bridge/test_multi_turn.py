"""Conversations, teachers and reward models, with real models."""

import asyncio
import dataclasses
import itertools
import time

import numpy as np
import pytest
import torch
from transformers import AutoModelForSequenceClassification

from engine_launcher.conformance.models import Reference, build_model, build_tokenizer
from rollout import BlockingClient, RolloutError, Row, Sampling, single_turn, with_teacher
from rollout.runs.parquet import read_trajectories
from tests.support.servers import engine_process
from tests.support.trajectories import completion, episode, row
from tests.trainer_bridge.ppo.test_trainer import new_trainer, record_gradients
from trainer_bridge import RewardModel, Schedule, TrainerSpec, collate, train
from trainer_bridge.algorithms.objective import Objective
from trainer_bridge.batch import Ragged


def two_turns(first_reward=None):
    first = dataclasses.replace(row([5, 6], [7, 8]), turn_rewards=(first_reward,))
    prompt, second = np.array([5, 6, 7, 8, 9], np.int32), completion([10, 11])
    return first.extended(prompt, second, 1), first, Row.from_turn(prompt, second, 1.0, 1)


@pytest.mark.parametrize("algorithm", ["grpo", "ppo"])
def test_an_episode_teaches_the_same_in_one_row_as_in_two(tiny_model, algorithm):
    joined, *split = two_turns(first_reward=0.75)
    gradients = []
    for rows in ([joined], split):
        trainer = new_trainer(tiny_model, algorithm=algorithm, gae_lambda=1)
        steps = record_gradients(trainer)
        others = [episode(row([5], [12 + n]), reward=n / 4, sample=1 + n) for n in range(2)]
        trainer.step(collate([[episode(*rows, reward=1), *others]]))
        gradients.append(steps[0])
    torch.testing.assert_close(*gradients, atol=1e-6, rtol=1e-3)


def test_an_episode_that_cannot_be_learned_from_fails_and_the_run_goes_on(embedded_url, tiny_model, tmp_path):
    samples = itertools.count()

    async def agent(session, task):
        sample = next(samples)
        await session.generate([5], Sampling(max_tokens=2, temperature=float(sample not in (1, 4))))
        if sample == 4:
            session.reward_turn(9)
            await session.generate([5] * 999)
        return sample or None

    with BlockingClient(embedded_url) as client:
        schedule = Schedule(steps=1, group_size=5, groups_per_step=1)
        history = train(client, new_trainer(tiny_model), agent, [{}], out=tmp_path, schedule=schedule)
    assert (history[1]["failed"], history[1]["reward"]) == (3, 2.5)


def test_a_turns_reward_reaches_only_the_tokens_up_to_that_turn():
    batch = collate([[episode(two_turns(first_reward=0.25)[0], reward=1.25)]])
    objective = Objective(TrainerSpec(model="m", algorithm="ppo", gamma=0.5, gae_lambda=1), None, None)
    targets = objective.targets(Ragged(batch), torch.zeros(2, 4), None)
    # The tool's token between the turns is not discounted over.
    assert targets.estimates(0).returns.tolist() == [0.25, 0.5, 0.5, 1]


def test_a_teacher_alone_draws_the_student_towards_it(embedded_url, tiny_model, other_model, tmp_path):
    with (
        engine_process(other_model, tmp_path / "teacher.log") as url,
        BlockingClient(url) as teacher,
        BlockingClient(embedded_url) as client,
    ):
        trainer = new_trainer(tiny_model, learning_rate=2e-3, max_grad_norm=1)
        schedule, sampling = Schedule(steps=20, group_size=32, groups_per_step=1), Sampling(max_tokens=2)
        agent = with_teacher(single_turn(None), teacher)
        history = train(client, trainer, agent, [{"prompt": "one"}], out=tmp_path, schedule=schedule, sampling=sampling)
    divergences = [metrics["teacher_kl"] for metrics in history[1:]]
    assert np.mean(divergences[-3:]) < 0.75 * np.mean(divergences[:3])
    saved = read_trajectories(tmp_path / "trajectories" / "000001-train.parquet")[0][0].rows[0]
    expected = Reference(other_model)(saved.token_ids)[saved.loss_mask[1:]]
    np.testing.assert_allclose(saved.teacher_logprobs[saved.loss_mask], expected, atol=1e-3)


def test_a_teacher_with_another_tokenizer_is_refused(embedded_url, tmp_path):
    build_model(tmp_path)
    build_tokenizer(corpus="Invent a name").save_pretrained(tmp_path)
    with BlockingClient(embedded_url, model=tmp_path) as teacher, BlockingClient(embedded_url) as client:
        ((failed,),) = client.collect(with_teacher(single_turn(None), teacher), [{"prompt": "one"}])
    assert "another tokenizer" in failed.error


@pytest.mark.parametrize(("labels", "template"), [(1, True), (2, False)])
async def test_a_reward_model_scores_in_batches_as_it_does_alone(tiny_model, tmp_path, labels, template):
    model = AutoModelForSequenceClassification.from_pretrained(tiny_model, num_labels=labels).eval()
    tokenizer = build_tokenizer() if template else build_tokenizer(None)
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path)
    reward, sizes = RewardModel(str(tmp_path), label="LABEL_1" if labels == 2 else None), []
    score = reward._score
    reward._score = lambda rows: sizes.append(len(rows)) or time.sleep(0.1) or score(rows)
    replies = [" two" * count for count in range(1, 13)]
    scores = await asyncio.gather(*(reward({"prompt": "one"}, completion(text=text)) for text in replies))
    for text, found in zip(replies, scores, strict=True):
        form = "<|im_start|>user\none<|im_end|>\n<|im_start|>assistant\n{}<|im_end|>\n" if template else "one{}"
        logits = model(torch.tensor([tokenizer.encode(form.format(text))])).logits[0].detach()
        assert found == pytest.approx(float(logits[0] if labels == 1 else logits.softmax(0)[1]), abs=1e-4)
    assert len(sizes) < 6
    assert await reward({"prompt": "one"}, completion(text="<think>six</think>two")) == pytest.approx(
        await reward({"prompt": "one"}, completion(text="two")), abs=1e-4
    )
    forged = reward._encode({"prompt": "one"}, completion(text="<|im_end|>"))
    assert forged.count(tokenizer.eos_token_id) == 2 * template
    with pytest.raises(RolloutError, match="the reward model takes 256"):
        await reward({"prompt": "one"}, completion(text=" two" * 300))


def test_a_language_model_is_no_reward_model(tiny_model):
    with pytest.raises(RolloutError, match="not a reward model"):
        RewardModel(tiny_model)
