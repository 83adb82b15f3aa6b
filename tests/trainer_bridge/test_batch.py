import dataclasses
import pickle
import tracemalloc

import numpy as np
import pytest
import torch

from rollout import RolloutError
from tests.support.trajectories import episode, row, with_tool_turn
from trainer_bridge import Batch, StepResult, collate
from trainer_bridge.batch import Ragged
from trainer_bridge.loop.gap import logprob_gap, staleness
from trainer_bridge.trainer import ragged_result

PER_TOKEN = {
    "token_ids": torch.int64,
    "attention_mask": torch.bool,
    "loss_mask": torch.bool,
    "logprobs": torch.float32,
    "versions": torch.int32,
    "turn_rewards": torch.float32,
    "teacher_logprobs": torch.float32,
}


def test_masks_come_from_who_produced_a_token_even_when_padding_is_the_end_token():
    end = 2
    batch = collate(
        [[episode(row([end, 5], [6, end], logprobs=[-1, 0], version=3)), episode(row([5], [end]))]], pad_id=end
    )
    assert batch.token_ids.tolist() == [[end, 5, 6, end], [5, end, end, end]]
    assert batch.attention_mask.int().tolist() == [[1, 1, 1, 1], [1, 1, 0, 0]]
    assert batch.loss_mask.int().tolist() == [[0, 0, 1, 1], [0, 1, 0, 0]]
    assert batch.logprobs.tolist() == [[0, 0, -1, 0], [0, -0.5, 0, 0]]
    assert batch.versions.tolist() == [[-1, -1, 3, 3], [-1, 0, -1, -1]]


def test_groups_are_matched_by_id_and_failures_are_left_out():
    turn = row([1], [2])
    batch = collate(
        [
            [episode(turn, group="a", reward=1), episode(turn, turn, group="b", reward=2)],
            [episode(turn, group="a", error="boom"), episode(turn, group="a", reward=3)],
        ]
    )
    assert batch.rewards.tolist() == [1, 2, 2, 3]
    assert (batch.group_index.tolist(), batch.episode_index.tolist()) == ([0, 1, 1, 0], [0, 1, 1, 2])


@pytest.mark.parametrize(("options", "message"), [({"error": "boom"}, "failed"), ({"reward": None}, "no reward")])
def test_a_batch_without_rewards_is_refused(options, message):
    with pytest.raises(RolloutError, match=message):
        collate([[episode(row([1], [2]), **options)]])


def test_the_gap_is_absolute_and_only_on_the_current_version():
    batch = collate([[episode(row([1], [2, 3], version=4)), episode(row([1], [2], version=3))]])
    result = StepResult(torch.tensor([[9, -0.3, -0.7], [9, -5, 9]]))
    gap = logprob_gap(batch, result, version=4)
    assert (gap["logprob_gap"], gap["ratio_out_of_band"]) == (pytest.approx(0.2), 1)
    assert logprob_gap(batch, result, version=5) == {"logprob_gap": None}
    ages = staleness(batch, result, version=5)
    assert (ages["staleness"], ages["staleness_max"]) == (4 / 3, 2)
    assert (ages["ratio_min"], ages["ratio_max"]) == pytest.approx(np.exp([-4.5, 0.2]))
    with pytest.raises(RolloutError, match=r"shape \(2, 2\).*\(2, 3\)"):
        logprob_gap(batch, StepResult(result.logprobs[:, 1:]), version=4)


def taught_batch():
    rows = dataclasses.replace(with_tool_turn([5], [6], [7], [8, 9]), turn_rewards=(0.5, None)), row([5], [6])
    return collate([[episode(dataclasses.replace(own, teacher_logprobs=2 * own.logprobs)) for own in rows]])


@pytest.mark.parametrize(
    "copy",
    [
        lambda batch: batch,
        lambda batch: batch.to("cpu"),
        dataclasses.replace,
        lambda batch: dataclasses.replace(batch).to("cpu"),
        lambda batch: pickle.loads(pickle.dumps(batch)),
        lambda batch: Batch(**dataclasses.asdict(batch)),
    ],
)
def test_every_copy_of_a_batch_has_the_same_fields_padded_or_by_row(copy):
    batch, expected = copy(taught_batch()), taught_batch()
    assert isinstance(batch, Batch) and len(batch) == 2
    assert expected.turn_rewards.tolist() == [[0, 0.5, 0, 0, 0], [0] * 5]
    assert torch.equal(expected.teacher_logprobs, 2 * expected.logprobs)
    rows = Ragged(batch)
    assert (rows.shape, rows.sampled_tokens.tolist(), rows.has_teacher) == ((2, 5), [3, 1], True)
    for name, dtype in PER_TOKEN.items():
        assert torch.equal(rows.row(name, 1), getattr(expected, name)[1, :2])
        assert getattr(batch, name).dtype == dtype and torch.equal(getattr(batch, name), getattr(expected, name))


def test_another_device_gets_every_field():
    moved = taught_batch().to("meta")
    assert {getattr(moved, name).device.type for name in (*PER_TOKEN, "rewards")} == {"meta"}


def test_a_change_to_a_padded_field_is_what_the_trainer_reads_and_leaves_the_episodes_alone():
    own = row([5], [6, 7])
    batch = collate([[episode(own)]])
    batch.loss_mask[0, 2] = False
    rows = Ragged(batch)
    batch.logprobs[0, 1], batch.token_ids[0, 0] = -3, 4
    assert (rows.at_sampled(rows.row("logprobs", 0), 0).tolist(), rows.token_ids(0).tolist()) == ([-3], [4, 6, 7])
    assert (own.token_ids.tolist(), own.logprobs[1:].tolist(), rows.has_teacher) == ([5, 6, 7], [-0.5, -0.5], False)


def test_a_ragged_result_is_shaped_like_the_batch_and_has_the_same_gap():
    batch = taught_batch()
    result = ragged_result(Ragged(batch), torch.tensor([-1.0, -2, -3, -4]), {"loss": 1})
    padded = StepResult(torch.tensor([[0, -1.0, 0, -2, -3], [0, -4, 0, 0, 0]]))
    for metrics in (logprob_gap, staleness):
        assert metrics(batch, result, 0) == metrics(batch, padded, 0)
    result = pickle.loads(pickle.dumps(result))
    assert torch.equal(result.logprobs, padded.logprobs) and result.metrics == {"loss": 1}


def test_one_long_row_does_not_widen_the_others():
    episodes = [episode(row([5], [6] * length, text="x" * 9 * length)) for length in [100_000] + [500] * 200]
    tracemalloc.start()
    try:
        batch = collate([episodes])
        rows = Ragged(batch.to("cpu"))
        staleness(batch, ragged_result(rows, rows.zeros(), {}), 0)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    # Even a mask would take 20 MB.
    assert peak < 8e6 and len(pickle.dumps(batch)) < 9 * 200_000
