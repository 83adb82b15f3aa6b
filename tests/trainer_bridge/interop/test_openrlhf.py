"""Against OpenRLHF's real `Experience`."""

import pytest

from tests.trainer_bridge.interop.test_exports import two_episodes
from trainer_bridge import to_openrlhf

pytestmark = pytest.mark.trainers


def test_openrlhf_splits_our_experience_and_takes_off_its_padding():
    from openrlhf.trainer.ppo_utils.experience import Experience, remove_padding_in_sequences, split_experience_batch

    first, second = remove_padding_in_sequences(split_experience_batch(Experience(**to_openrlhf([two_episodes()]))))
    assert (second.sequences.tolist(), second.action_mask.tolist()) == ([1, 2, 3, 40], [0, 0, 1])
    assert first.rollout_log_probs.tolist() == pytest.approx([-0.2, -0.3, 0, -0.5])
    assert (float(first.rewards), float(second.rewards)) == (1, 0.5)
