import pytest
import torch

from rollout import RolloutError
from tests.support.trajectories import episode, row
from trainer_bridge import collate
from trainer_bridge.loop.gap import logprob_gap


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
    trainer_logprobs = torch.tensor([[9, -0.3, -0.7], [9, -5, 9]])
    gap = logprob_gap(batch, trainer_logprobs, version=4)
    assert (gap["logprob_gap"], gap["ratio_out_of_band"]) == (pytest.approx(0.2), 1)
    assert logprob_gap(batch, trainer_logprobs, version=5) == {"logprob_gap": None}
