import numpy as np
import pytest

from rollout.client.weights.verify import probe_prompt
from trainer_bridge import PPOTrainer, TrainerSpec
from trainer_bridge.sync.noise import noisy_weights


@pytest.mark.trainers
def test_the_proof_moves_a_trained_model_clearly_without_wrecking_it(tmp_path):
    trainer, vocab_size = PPOTrainer(TrainerSpec(model="HuggingFaceTB/SmolLM2-135M-Instruct")), 49152
    token_ids = probe_prompt(vocab_size, None).tolist()
    before = np.array(trainer.logprobs(token_ids))
    with noisy_weights(trainer, tmp_path, vocab_size, None):
        # At about 3, this model amplifies rounding until a sound vLLM misses the float32 tolerance.
        assert 0.5 < np.abs(trainer.logprobs(token_ids) - before).mean() < 2
    assert trainer.logprobs(token_ids) == before.tolist()
