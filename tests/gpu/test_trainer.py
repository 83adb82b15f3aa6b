"""The trainer in half precision, on CUDA if there is one and otherwise on the CPU, against float32 on the CPU."""

import time
import warnings

import pytest
import torch

from tests.support.families import build_family
from tests.support.gradients import gradients_of, relative_error, unclipped, uneven_batch
from tests.support.trajectories import episode, row
from trainer_bridge import PPOTrainer, collate
from trainer_bridge.ppo.passes.attention_choice import varlen_gap

ON_GPU = torch.cuda.is_available()
DEVICE = torch.cuda.get_device_name() if ON_GPU else "CPU"
HAS_FLASH_ATTENTION = ON_GPU and torch.cuda.get_device_capability() >= (8, 0)
# The mean logprob gap, and the worst tensor's gradient error. Three to four times the most that a CPU gives.
LIMITS = {"bfloat16": (0.06, 0.15), "float16": (0.008, 0.02)}
half_precisions = pytest.mark.parametrize("dtype", LIMITS)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Both have grouped heads, and the second a sliding window too."""
    return {family: build_family(tmp_path_factory.mktemp(family), family) for family in ("qwen3", "gemma3_text")}


@half_precisions
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen3", {"kl_coef": 0.1, "offload": True, "micro_batch_tokens": 200}),
        ("qwen3", {"algorithm": "grpo", "packing": False}),
        ("gemma3_text", {"algorithm": "grpo", "gradient_checkpointing": True}),
    ],
    ids=["ppo", "padded", "sliding"],
)
def test_a_step_is_near_that_in_float32(models, family, settings, dtype):
    batch = uneven_batch(groups=2)
    exact_spec = unclipped(models[family], **settings | {"packing": False, "gpus": 0})
    expected, exact = gradients_of(PPOTrainer(exact_spec), batch)
    start = time.perf_counter()
    trainer = PPOTrainer(unclipped(models[family], dtype=dtype, **settings))
    ready = time.perf_counter() - start
    found, result = gradients_of(trainer, batch)
    gap, error = (
        float((result.logprobs - exact.logprobs)[batch.loss_mask].abs().mean()),
        relative_error(found, expected),
    )
    print(
        f"{family} in {dtype} on {DEVICE}: ready in {ready:.2f} s, logprob gap {gap:.2g}, gradient error {error:.2g}, "
        f"{trainer.step(batch).metrics['trainer_tokens_per_second']:.0f} tokens/s"
    )
    assert trainer.policy.value_head.weight.is_cuda == ON_GPU
    assert 0 < gap < LIMITS[dtype][0] and error < LIMITS[dtype][1]


@half_precisions
def test_variable_length_attention_is_chosen_where_the_device_has_it(models, caplog, dtype):
    trainer = PPOTrainer(unclipped(models["gemma3_text"], dtype=dtype))
    choices = trainer.policy.attention.uses_varlen
    for kind, is_varlen in choices.items():
        gap = is_varlen and varlen_gap(kind, torch.device("cuda"), getattr(torch, dtype), share=True)
        kernel = f"variable-length, gap {gap:.2g}" if is_varlen else "masked"
        print(f"{'sliding' if kind.window else 'full'} attention in {dtype} on {DEVICE}: {kernel}")
    assert list(choices.values()) == [HAS_FLASH_ATTENTION] * 2, caplog.text
    assert ("use masked attention" in caplog.text) != HAS_FLASH_ATTENTION
    # A pack of one token, as an idle worker has.
    exact = PPOTrainer(unclipped(models["gemma3_text"], gpus=0))
    assert trainer.logprobs([5, 6]) == pytest.approx(exact.logprobs([5, 6]), abs=3 * LIMITS[dtype][0])


@half_precisions
def test_it_learns_and_resumes(models, tmp_path, dtype):
    spec = unclipped(models["qwen3"], dtype=dtype, algorithm="grpo")
    batch = collate([[episode(row([5], [6 + reply]), reward=reply) for reply in range(2)]])
    trainer, resumed = PPOTrainer(spec), PPOTrainer(spec)
    (before,) = trainer.logprobs([5, 7])
    trainer.step(batch)
    trainer.save_checkpoint(tmp_path)
    resumed.load_checkpoint(tmp_path)
    first, second = (own.step(batch).metrics for own in (trainer, resumed))
    (after,) = resumed.logprobs([5, 7])
    print(f"the rewarded reply in {dtype} on {DEVICE}: logprob {before:.2f} to {after:.2f}")
    assert after > before + 1 and [after] == pytest.approx(trainer.logprobs([5, 7]), abs=LIMITS[dtype][0])
    assert first.get("loss_scale") == second.get("loss_scale")


def test_float16_recovers_from_an_overflow(models):
    trainer = PPOTrainer(unclipped(models["qwen3"], dtype="float16"))
    trainer._learner.load_state({"steps": 0, "loss_scale": {"scale": 2**26}})
    metrics = trainer.step(uneven_batch(groups=1)).metrics
    print(f"float16 on {DEVICE}: the loss scale fell from {2**26} to {metrics['loss_scale']:.0f}")
    assert 1 < metrics["loss_scale"] < 2**26 and not metrics["skipped"]


@pytest.mark.skipif(not ON_GPU, reason="tests/trainer_bridge/ppo/passes/test_waits.py counts them without a GPU")
def test_more_passes_add_no_waits(models):
    def waits(micro_batch_tokens):
        trainer = PPOTrainer(unclipped(models["qwen3"], dtype="bfloat16", micro_batch_tokens=micro_batch_tokens))
        trainer.step(uneven_batch())
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                trainer.step(uneven_batch())
            finally:
                torch.cuda.set_sync_debug_mode("default")
        return sum("called a synchronizing" in str(warning.message) for warning in caught)

    few, many = waits(4096), waits(60)
    print(f"waits in a step on {DEVICE}: {few} with one pass, {many} with many")
    assert 0 < many <= few
