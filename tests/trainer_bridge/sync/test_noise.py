import numpy as np
import pytest
from trainer_bridge.loop.weight_sync import load_noisy_weights

from rollout.client.weights.verify import probe_prompt
from trainer_bridge import PPOTrainer, TrainerSpec


@pytest.mark.trainers
def test_the_proof_moves_a_trained_model_clearly_without_wrecking_it(tmp_path):
    trainer, vocab_size = PPOTrainer(TrainerSpec(model="HuggingFaceTB/SmolLM2-135M-Instruct")), 49152
    token_ids = probe_prompt(vocab_size, None).tolist()
    before = np.array(trainer.logprobs(token_ids))
    trainer.save_weights(tmp_path / "original")
    load_noisy_weights(trainer, tmp_path / "original", tmp_path / "changed", vocab_size, None)
    # At about 3, this model amplifies rounding until a sound vLLM misses the float32 tolerance.
    assert 0.5 < np.abs(trainer.logprobs(token_ids) - before).mean() < 2
