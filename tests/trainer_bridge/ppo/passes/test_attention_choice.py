"""torch's `varlen_attn` runs here on a stand-in for its CUDA operators. tests/gpu has the real ones."""

import logging

import pytest
import torch
from torch.testing import assert_close

from tests.support.families import build_family
from tests.support.flash_attention import flash_attention_on_cpu
from tests.support.gradients import gradients_of, relative_error, unclipped, uneven_batch
from tests.support.trajectories import episode, row
from trainer_bridge import PPOTrainer, collate


def cpu_trainer(model, **settings):
    return PPOTrainer(unclipped(model, gpus=0, **settings))


@pytest.fixture(scope="module")
def windowed_model(tmp_path_factory):
    """It has a sliding and a full layer, grouped heads, and a scale of its own."""
    return build_family(tmp_path_factory.mktemp("windowed"), "gemma3_text")


@pytest.mark.parametrize(
    ("family", "settings", "chosen"),
    [
        ("llama", {"share_prefixes": False, "kl_coef": 0.1}, [True]),
        ("gemma3_text", {"gradient_checkpointing": True, "micro_batch_tokens": 200}, [True, True]),
        ("llama4_text", {}, [False, True]),
        ("gemma2", {}, [False, False]),
        ("gpt_oss", {}, [False, False]),
        ("deepseek_v3", {}, [False]),
    ],
)
def test_layers_that_the_kernel_suits_use_it_and_learn_the_same(tmp_path, caplog, family, settings, chosen):
    model, batch = build_family(tmp_path, family), uneven_batch(groups=2)
    expected, padded = gradients_of(cpu_trainer(model, **settings, packing=False), batch)
    with flash_attention_on_cpu() as calls, caplog.at_level(logging.INFO, "trainer_bridge"):
        trainer = cpu_trainer(model, **settings)
        calls.clear()
        found, result = gradients_of(trainer, batch)
    assert list(trainer.policy.attention.uses_varlen.values()) == chosen
    assert bool(calls) == any(chosen) == ("use variable-length attention" in caplog.text)
    assert ("use masked attention" in caplog.text) != all(chosen)
    assert relative_error(found, expected) < 1e-3
    assert_close(result.logprobs, padded.logprobs, atol=2e-4, rtol=0)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize(
    ("fault", "chosen"),
    [
        (None, [True, True]),
        ("window", [False, True]),
        ("alignment", [False, False]),
        ("scale", [False, False]),
        ("backward", [False, False]),
    ],
)
def test_the_comparison_tells_a_wrong_kernel_from_rounding(windowed_model, caplog, dtype, fault, chosen):
    with flash_attention_on_cpu(fault):
        trainer = cpu_trainer(windowed_model, dtype=dtype)
    assert list(trainer.policy.attention.uses_varlen.values()) == chosen
    assert ("its results were off by" in caplog.text) == bool(fault)


def test_a_device_without_the_kernel_gets_one_warning(windowed_model, caplog):
    cpu_trainer(windowed_model, dtype="bfloat16", kl_coef=0.1)
    (warning,) = (message for message in caplog.messages if "use masked attention" in message)
    assert "on a GPU that has FlashAttention" in warning


def test_the_reference_model_rounds_as_the_policy_does(windowed_model):
    with flash_attention_on_cpu():
        trainer = cpu_trainer(windowed_model, dtype="bfloat16", kl_coef=0.1)
        assert trainer.step(uneven_batch(groups=1)).metrics["kl"] == 0


@pytest.mark.parametrize(("replies", "uses_kernel"), [(4, True), (16, False)])
def test_a_long_prompt_is_not_copied_for_many_short_replies(tiny_model, caplog, replies, uses_kernel):
    with flash_attention_on_cpu() as calls:
        trainer = cpu_trainer(tiny_model)
        calls.clear()
        batch = collate([[episode(row([5] * 200, [6 + reply, 7]), reward=reply) for reply in range(replies)]])
        for _ in range(2):
            trainer.step(batch)
    assert bool(calls) == uses_kernel
    assert caplog.text.count("many short replies") == (0 if uses_kernel else 1)


def test_the_kernel_gets_half_precision_from_a_layer_whose_values_are_float32(tiny_model):
    with flash_attention_on_cpu() as calls:
        trainer = cpu_trainer(tiny_model, dtype="bfloat16")
        trainer.policy.layers[0].self_attn.v_proj.register_forward_hook(lambda _, __, values: values.float())
        calls.clear()
        trainer.step(uneven_batch(groups=1))
    assert set(calls) == {torch.bfloat16}
