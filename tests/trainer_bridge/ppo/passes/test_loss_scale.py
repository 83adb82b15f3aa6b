"""float16 must learn what float32 learns, whatever the size of its gradients."""

import pytest
import torch

from tests.support.gradients import gradients_of, relative_error, unclipped, uneven_batch
from trainer_bridge import PPOTrainer
from trainer_bridge.ppo.passes import loss_scale
from trainer_bridge.ppo.passes.loss_scale import GROWTH_INTERVAL, MAX_SCALE, LossScale


def scaled_by(factor):
    return lambda tokens: -factor * tokens.logprobs * tokens.advantages


def float16_error(model, factor, **settings):
    """How far a float16 step's gradients are from float32's, and both steps' metrics."""
    (expected, exact), (found, result) = (
        gradients_of(
            PPOTrainer(unclipped(model, dtype=dtype, **settings), policy_loss=scaled_by(factor)), uneven_batch(groups=1)
        )
        for dtype in ("float32", "float16")
    )
    return relative_error(found, expected), result.metrics, exact.metrics


def test_small_gradients_vanish_without_the_scale_and_not_with_it(tiny_model, monkeypatch):
    assert float16_error(tiny_model, 1e-5, algorithm="grpo")[0] < 0.03
    monkeypatch.setattr(LossScale, "candidates", lambda *_: [1])
    assert float16_error(tiny_model, 1e-5, algorithm="grpo")[0] > 0.3


@pytest.mark.parametrize("algorithm", ["ppo", "grpo"])
def test_an_overflow_is_repeated_at_a_lower_scale_and_counts_once(tiny_model, algorithm):
    error, metrics, exact = float16_error(tiny_model, 1000, algorithm=algorithm, micro_batch_tokens=60)
    first = LossScale().candidates(int(uneven_batch(groups=1).loss_mask.sum()))[0]
    assert metrics["loss_scale"] <= first / 4 and not metrics["skipped"] and error < 0.03
    for name in ("entropy", "grad_norm"):
        assert metrics[name] == pytest.approx(exact[name], rel=0.02)


@pytest.mark.parametrize(("factor", "passes"), [(torch.nan, 1), (1e12, 4)], ids=["loss", "gradients"])
def test_a_step_that_no_scale_helps_is_skipped_and_leaves_the_scale(tiny_model, factor, passes):
    calls = []
    trainer = PPOTrainer(
        unclipped(tiny_model, dtype="float16", algorithm="grpo"),
        policy_loss=lambda tokens: calls.append(1) or scaled_by(factor)(tokens),
    )
    trainer._learner.load_state({"steps": 0, "loss_scale": (state := {"scale": 8, "steady_steps": 3})})
    before = trainer.logprobs([5, 6, 7])
    assert trainer.step(uneven_batch(groups=1)).metrics["skipped"] == 1 and len(calls) == passes
    assert trainer._learner.state()["loss_scale"] == state and trainer.logprobs([5, 6, 7]) == before


def test_the_scale_and_its_growth_resume_from_a_checkpoint(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr(loss_scale, "FIRST_SCALE_PER_TOKEN", 1)
    monkeypatch.setattr(loss_scale, "GROWTH_INTERVAL", 2)
    batch = uneven_batch(groups=1)
    first, second = (PPOTrainer(unclipped(tiny_model, dtype="float16")) for _ in range(2))
    scale = first.step(batch).metrics["loss_scale"]
    first.save_checkpoint(tmp_path)
    second.load_checkpoint(tmp_path)
    # A larger batch, which would start at another scale.
    assert [second.step(uneven_batch()).metrics["loss_scale"] for _ in range(2)] == [scale, 2 * scale]


def test_a_checkpoint_of_another_precision_loads(tiny_model, tmp_path):
    exact, half = (PPOTrainer(unclipped(tiny_model, dtype=dtype)) for dtype in ("float32", "float16"))
    assert "loss_scale" not in exact.step(uneven_batch(groups=1)).metrics
    exact.save_checkpoint(tmp_path)
    half.load_checkpoint(tmp_path)
    assert half.step(uneven_batch(groups=1)).metrics["loss_scale"] > 1


def test_gradients_that_never_overflow_do_not_raise_the_scale_for_ever():
    scale = LossScale()
    for _ in range(60 * GROWTH_INTERVAL):
        scale.accept(scale.candidates(100)[0])
    assert scale.candidates(100)[0] == MAX_SCALE
