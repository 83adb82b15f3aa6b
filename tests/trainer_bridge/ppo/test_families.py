"""Every family against a plain transformers forward pass, and its exports against its checkpoint."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from engine_launcher.conformance.models import Reference, build_model
from rollout.errors import InputError
from tests.support.families import FAMILIES, FamilyReference, build_family, edit_config
from tests.support.gradients import (
    gradients_of,
    relative_error,
    rewrite_as_format_1,
    unclipped,
    uneven_batch,
    with_bfloat16_matrices,
)
from trainer_bridge import PPOTrainer

PROBE = list(range(40, 110))
BALANCED = {"output_router_logits": True, "router_aux_loss_coef": 0.5}


def tensors_of(folder):
    return load_file(Path(folder, "model.safetensors"))


def config_of(folder):
    return json.loads(Path(folder, "config.json").read_text())


def rows_of(batch):
    return [ids[mask.bool()].tolist() for ids, mask in zip(batch.token_ids, batch.attention_mask, strict=True)]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_step_has_the_logprobs_and_gradients_of_each_row_alone(tmp_path, family):
    model, batch = build_family(tmp_path, family), uneven_batch(groups=2)
    trainer = PPOTrainer(
        unclipped(model, algorithm="grpo", correction="none", gradient_checkpointing=True),
        policy_loss=lambda tokens: -tokens.logprobs,
    )
    found, result = gradients_of(trainer, batch)

    reference, logprobs = FamilyReference(model).model, []
    for ids, temperature, mask in zip(rows_of(batch), batch.temperatures, batch.loss_mask, strict=True):
        distributions = (reference(torch.tensor([ids])).logits[0, :-1] / temperature).log_softmax(-1)
        logprobs.append(distributions[range(len(ids) - 1), ids[1:]][mask[1 : len(ids)]])
    (-torch.cat(logprobs).mean()).backward()
    assert_close(result.logprobs[batch.loss_mask], torch.cat(logprobs).detach(), atol=2e-4, rtol=0)
    expected = {f"model.{name}": own.grad for name, own in reference.named_parameters() if own.grad is not None}
    assert relative_error({name: own for name, own in found.items() if name.startswith("model.")}, expected) < 1e-3


@pytest.mark.parametrize("family", FAMILIES)
def test_an_export_is_its_checkpoint_with_trained_weights(tmp_path, family):
    model, export = build_family(tmp_path / "model", family), tmp_path / "export"
    trainer = PPOTrainer(unclipped(model))
    trainer.step(uneven_batch(groups=1))
    trainer.save_checkpoint(export)
    before, after = tensors_of(model), tensors_of(export)
    assert config_of(export) == config_of(model)
    assert {name: own.shape for name, own in after.items()} == {name: own.shape for name, own in before.items()}
    tower = [name for name in before if "vis" in name]
    assert bool(tower) == bool(FAMILIES[family].outer) and all(after[name].equal(before[name]) for name in tower)
    np.testing.assert_allclose(FamilyReference(export)(PROBE), trainer.logprobs(PROBE), atol=2e-4)

    assert_close(dict(trainer.named_weights()), after, atol=0, rtol=0)
    assert_close(dict(trainer.named_weights(torch.bfloat16)), with_bfloat16_matrices(after), atol=0, rtol=0)

    resumed = PPOTrainer(unclipped(model))
    assert resumed.logprobs(PROBE) != pytest.approx(trainer.logprobs(PROBE), abs=0.01)
    resumed.load_checkpoint(export)
    assert resumed.logprobs(PROBE) == pytest.approx(trainer.logprobs(PROBE), abs=1e-5)


def test_an_export_keeps_what_transformers_does_not_load(tmp_path):
    model, export = Path(build_family(tmp_path / "model", "qwen3_5")), tmp_path / "export"
    stored = {name: own.bfloat16() for name, own in tensors_of(model).items()}
    embeddings = "model.language_model.embed_tokens.weight"
    stored |= {"mtp.fc.weight": torch.randn(4, 4).bfloat16(), "lm_head.weight": stored[embeddings].clone()}
    save_file(stored, model / "model.safetensors", {"format": "pt"})
    edit_config(model, dtype="bfloat16", read_only_by_an_engine=3)
    (model / "preprocessor_config.json").write_text('{"patch_size": 16}')
    config, trainer = config_of(model), PPOTrainer(unclipped(str(model)))
    shutil.rmtree(model)
    trainer.step(uneven_batch(groups=1))
    trainer.save_weights(export)
    found = tensors_of(export)
    assert found.keys() == stored.keys() and found["mtp.fc.weight"].equal(stored["mtp.fc.weight"])
    assert found["lm_head.weight"].equal(found[embeddings]) and not found[embeddings].equal(stored[embeddings].float())
    assert config_of(export) == config | {"dtype": "float32"}
    assert (export / "preprocessor_config.json").read_text() == '{"patch_size": 16}'


def test_a_vision_model_that_was_saved_without_its_tower_trains_and_stays_so(tmp_path):
    model = build_family(tmp_path / "model", "qwen3_5")
    expected = FamilyReference(model)(PROBE)
    stored = {name: own.clone() for name, own in tensors_of(model).items() if "visual" not in name}
    save_file(stored, Path(model, "model.safetensors"), {"format": "pt"})
    trainer = PPOTrainer(unclipped(model))
    np.testing.assert_allclose(trainer.logprobs(PROBE), expected, atol=2e-4)
    trainer.save_weights(export := tmp_path / "export")
    assert (tensors_of(export).keys(), config_of(export)) == (stored.keys(), config_of(model))


def test_a_checkpoint_without_the_base_models_prefix_is_exported_without_it(tmp_path):
    model = build_model(tmp_path / "model", model_type="gpt2")
    stored = {name.removeprefix("transformer."): own.clone() for name, own in tensors_of(model).items()}
    save_file(stored, Path(model, "model.safetensors"), {"format": "pt"})
    trainer = PPOTrainer(unclipped(model))
    trainer.step(uneven_batch(groups=1))
    trainer.save_weights(tmp_path / "export")
    assert tensors_of(tmp_path / "export").keys() == stored.keys()
    np.testing.assert_allclose(Reference(tmp_path / "export")(PROBE), trainer.logprobs(PROBE), atol=2e-4)


@pytest.mark.parametrize("settings", [{}, {"lora_rank": 4}], ids=["whole", "lora"])
@pytest.mark.parametrize("family", ["qwen3_5", "gemma3"])
def test_a_checkpoint_of_what_the_causal_auto_class_loads_resumes(tmp_path, monkeypatch, family, settings):
    """Release 0.1 wrote those: Qwen3.5 without its tower, and Gemma 3 with an adapter on its tower too."""
    spec = unclipped(build_family(tmp_path / "model", family), **settings)
    with monkeypatch.context() as patch:
        patch.setattr("trainer_bridge.ppo.storage.sharded_model.read_model", lambda model, _: Reference(model).model)
        patch.setattr("trainer_bridge.ppo.storage.sharded_model.remove_towers", lambda _: {})
        patch.setattr("trainer_bridge.ppo.lora.body_names", lambda _: ["model"])
        patch.setattr(
            "trainer_bridge.ppo.storage.export.Exporter.write", lambda own, _, to: own._model.save_pretrained(to)
        )
        old = PPOTrainer(spec)
        old.step(uneven_batch(groups=1))
        old.save_checkpoint(tmp_path / "old")
    rewrite_as_format_1(tmp_path / "old")
    new = PPOTrainer(spec)
    new.load_checkpoint(tmp_path / "old")
    for trainer in (old, new):
        trainer.step(uneven_batch(1, groups=1))
    assert new.logprobs(PROBE) == pytest.approx(old.logprobs(PROBE), abs=1e-4)


@pytest.mark.parametrize("layout", [{}, {"micro_batch_tokens": 60, "gradient_checkpointing": True}])
@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_next", "qwen3_5_moe", "gpt_oss"])
def test_the_balance_loss_is_that_of_transformers_on_the_whole_batch(tmp_path, family, layout):
    model, batch = build_family(tmp_path, family, **BALANCED), uneven_batch(groups=2)
    trainer = PPOTrainer(unclipped(model, algorithm="grpo", **layout), advantage=lambda batch: 0 * batch.rewards)
    found, result = gradients_of(trainer, batch)

    reference = FamilyReference(model).model
    # A row's last token is no input.
    inputs = {"input_ids": batch.token_ids[:, :-1], "attention_mask": batch.attention_mask[:, 1:].long()}
    imbalance = reference(**inputs, output_router_logits=True).aux_loss
    (0.5 * imbalance).backward()
    assert result.metrics["balance_loss"] == pytest.approx(imbalance.item(), rel=1e-4)
    assert result.metrics["loss"] == pytest.approx(0.5 * imbalance.item(), rel=1e-4)
    expected = {f"model.{name}": own.grad for name, own in reference.named_parameters() if own.grad is not None}
    assert relative_error({name: found[name] for name in expected}, expected) < 1e-3


@pytest.mark.parametrize(
    ("family", "config", "is_applied", "warns"),
    [
        ("llama4", BALANCED, True, False),
        ("qwen3_moe", {"router_aux_loss_coef": 0.5}, False, False),
        ("deepseek_v3", {"output_router_logits": True}, False, True),
    ],
)
def test_only_a_config_that_asks_gets_the_balance_loss(tmp_path, caplog, family, config, is_applied, warns):
    trainer = PPOTrainer(unclipped(build_family(tmp_path, family, **config)), advantage=lambda batch: 0 * batch.rewards)
    metrics = trainer.step(uneven_batch(groups=1)).metrics
    assert (metrics["grad_norm"] > 0, "balance_loss" in metrics) == (is_applied, is_applied)
    assert ("gets no balance loss" in caplog.text) == warns


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"quantization_config": {"quant_method": "mxfp4"}}, "is quantized.*copy in bfloat16"),
        ({"model_type": "t5"}, "t5 model, which AutoModelForCausalLM does not load"),
        ({"model_type": "unheard_of"}, "(?s)cannot read the config.*unheard_of"),
    ],
)
def test_a_model_that_cannot_be_trained_is_refused_with_the_reason(tmp_path, config, message):
    edit_config(build_model(tmp_path), **config)
    with pytest.raises(InputError, match=message):
        PPOTrainer(unclipped(str(tmp_path)))
