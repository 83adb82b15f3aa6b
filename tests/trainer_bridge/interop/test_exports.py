"""Each trainer's conventions, written out for one small batch."""

import pytest
import torch

from rollout import RolloutError
from tests.support.trajectories import episode, row, with_tool_turn
from trainer_bridge import to_openrlhf, to_slime, to_verl


def two_episodes():
    short = row([1, 2, 3], [40], logprobs=[-0.4], finish_reason="length")
    return [episode(with_tool_turn([1], [20, 30], [4], [50]), reward=1), episode(short, reward=0.5, sample=1)]


def test_verl_pads_prompts_on_the_left_and_responses_on_the_right():
    failed = episode(row([1], [2]), error="e")
    data = to_verl([[*two_episodes(), failed]], pad_id=9, prompt_length=4, response_length=5)
    assert data["prompts"].tolist() == [[9, 9, 9, 1], [9, 1, 2, 3]]
    assert data["responses"].tolist() == [[20, 30, 4, 50, 9], [40, 9, 9, 9, 9]]
    assert data["attention_mask"].tolist() == [[0, 0, 0, 1, 1, 1, 1, 1, 0], [0, 1, 1, 1, 1, 0, 0, 0, 0]]
    assert data["position_ids"].tolist() == [[0, 0, 0, 0, 1, 2, 3, 4, 4], [0, 0, 1, 2, 3, 3, 3, 3, 3]]
    assert data["response_mask"].tolist() == [[1, 1, 0, 1, 0], [1, 0, 0, 0, 0]]
    assert data["rollout_log_probs"].equal(torch.tensor([[-0.2, -0.3, 0, -0.5, 0], [-0.4, 0, 0, 0, 0]]))
    assert data["rm_scores"].tolist() == [[0, 0, 0, 1, 0], [0.5, 0, 0, 0, 0]]
    assert (data["uid"].tolist(), data["__num_turns__"].tolist()) == (["g", "g"], [4, 2])
    with pytest.raises(RolloutError, match="a response has 4 tokens"):
        to_verl([two_episodes()], pad_id=9, response_length=3)


def test_slime_gets_ragged_lists_over_the_response():
    (first, second), rows = to_slime([two_episodes(), [episode(row([1], [2]), row([3], [4]), group="h")]])
    assert (first["tokens"], first["response_length"], first["loss_mask"]) == ([1, 20, 30, 4, 50], 4, [1, 1, 0, 1])
    assert first["rollout_log_probs"] == pytest.approx([-0.2, -0.3, 0, -0.5])
    assert [(own["status"], own["reward"]) for own in (first, second)] == [("completed", 1), ("truncated", 0.5)]
    assert [(own["group_index"], own["index"], own["rollout_id"]) for own in rows] == [(1, 2, 2), (1, 3, 2)]


def test_openrlhf_leaves_out_the_first_position():
    data = to_openrlhf([two_episodes()])
    assert data["sequences"].tolist() == [[1, 20, 30, 4, 50], [1, 2, 3, 40, 0]]
    assert data["action_mask"].tolist() == [[1, 1, 0, 1], [0, 0, 1, 0]]
    assert data["rollout_log_probs"].equal(torch.tensor([[-0.2, -0.3, 0, -0.5], [0, 0, -0.4, 0]]))
    assert [data[name].tolist() for name in ("response_length", "total_length", "truncated")] == [
        [4, 1],
        [5, 4],
        [0, 1],
    ]


def test_what_a_trainer_would_misread_is_refused():
    two_rows = [[episode(row([1], [2]), row([3], [4]))]]
    for export in (to_openrlhf, lambda groups: to_verl(groups, pad_id=0)):
        with pytest.raises(RolloutError, match="2 training rows"):
            export(two_rows)
    with pytest.raises(RolloutError, match="finds groups by position"):
        to_openrlhf([two_episodes(), [episode(row([1], [2]), group="h"), episode(error="e", group="h")]])
    with pytest.raises(RolloutError, match="no reward"):
        to_slime([[episode(row([1], [2]), reward=None)]])
