"""Models that come with code of their own, in every part that loads a model."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from engine_launcher import EngineSpec, launch
from engine_launcher.conformance.models import Reference, build_model
from engine_launcher.embedded.runner import Runner
from engine_launcher.weights.untie import tied_names
from rollout.errors import InputError
from tests.support.commands import metrics_of, rollout, start
from tests.support.families import edit_config
from tests.support.gradients import unclipped, uneven_batch
from trainer_bridge import PPOTrainer, RewardModel

PROBE = [5, 6, 7, 8]
CPU = torch.device("cpu")
# It doubles the hidden states, so that a part that loaded a plain Llama would show.
CODE = """
import pathlib
import transformers

pathlib.Path({marker!r}).touch()

class OwnConfig(transformers.LlamaConfig):
    model_type = "own"

class OwnModel(transformers.LlamaForCausalLM):
    config_class = OwnConfig

    def __init__(self, config):
        super().__init__(config)
        self.model.norm.register_forward_hook(lambda module, inputs, output: 2 * output)
        if getattr(config, "mixes_tokens_itself", False):
            self.model.layers[0].self_attn.forward = lambda hidden_states, **_: (hidden_states.cumsum(1), None)

class OwnClassifier(transformers.LlamaForSequenceClassification):
    config_class = OwnConfig

    def __init__(self, config):
        super().__init__(transformers.LlamaConfig.from_dict(config.to_dict()))
"""
CLASSES = {
    "AutoConfig": "own.OwnConfig",
    "AutoModelForCausalLM": "own.OwnModel",
    "AutoModelForSequenceClassification": "own.OwnClassifier",
}


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    folder = build_model(tmp_path / "model")
    Path(folder, "own.py").write_text(CODE.format(marker=str(tmp_path / "ran")))
    edit_config(folder, model_type="own", auto_map=CLASSES)
    return folder


@pytest.mark.parametrize(
    "load",
    [
        lambda model: PPOTrainer(unclipped(model)),
        lambda model: RewardModel(model),
        lambda model: Runner(model, torch.float32, CPU, 100),
        lambda model: launch(EngineSpec(model=model)).__enter__(),
        tied_names,
    ],
    ids=["trainer", "reward model", "embedded engine", "launcher", "untying"],
)
def test_without_trust_no_code_runs_and_nobody_is_asked(model, tmp_path, monkeypatch, load):
    monkeypatch.setattr("builtins.input", lambda _: "y")
    with pytest.raises(InputError, match="set trust_remote_code=true"):
        load(model)
    assert not (tmp_path / "ran").exists()


def test_a_model_that_transformers_also_has_needs_no_trust_and_is_exported_with_its_code(model, tmp_path):
    edit_config(model, model_type="llama")
    PPOTrainer(unclipped(model)).save_weights(tmp_path / "export")
    assert not (tmp_path / "ran").exists() and (tmp_path / "export" / "own.py").is_file()


def test_with_trust_the_code_trains_and_serves_and_travels_with_each_export(model, tiny_model, tmp_path):
    spec, export = unclipped(model, trust_remote_code=True, kl_coef=0.1), tmp_path / "export"
    trainer, runner = PPOTrainer(spec), Runner(model, torch.float32, CPU, 100, trust_remote_code=True)
    np.testing.assert_allclose(trainer.logprobs(PROBE), Reference(tiny_model)(PROBE, temperature=0.5), atol=1e-4)
    assert tied_names(model, trust_remote_code=True) == {"lm_head.weight": "model.embed_tokens.weight"}
    trainer.step(uneven_batch(groups=1))
    trainer.save_checkpoint(export)
    runner.load_weights(str(export))
    resumed = PPOTrainer(spec)
    resumed.load_checkpoint(export)
    for logprobs in (next(runner.score(PROBE, 0))[0], resumed.logprobs(PROBE)):
        np.testing.assert_allclose(logprobs, trainer.logprobs(PROBE), atol=1e-4)


def test_a_trusted_reward_model_runs_its_code(model, tmp_path):
    edit_config(model, id2label={0: "good"})
    weights = load_file(Path(model, "model.safetensors")) | {"score.weight": torch.ones(1, 64)}
    save_file(weights, Path(model, "model.safetensors"), {"format": "pt"})
    assert type(RewardModel(model, trust_remote_code=True)._model).__name__ == "OwnClassifier"


def test_the_embedded_engine_refuses_code_that_mixes_tokens_past_its_cache(model):
    edit_config(model, mixes_tokens_itself=True)
    with pytest.raises(InputError, match="cannot run the attention of OwnModel"):
        Runner(model, torch.float32, CPU, 100, trust_remote_code=True)


TOKENIZER_CODE = """
import transformers

class OwnTokenizer(transformers.PreTrainedTokenizerFast):
    pass
"""


@pytest.mark.faults
def test_one_config_key_reaches_the_client_the_engines_and_the_trainer(model, tmp_path):
    Path(model, "own_tokenizer.py").write_text(TOKENIZER_CODE)
    settings = json.loads((path := Path(model, "tokenizer_config.json")).read_text())
    own = {"tokenizer_class": "OwnTokenizer", "auto_map": {"AutoTokenizer": [None, "own_tokenizer.OwnTokenizer"]}}
    path.write_text(json.dumps(settings | own))
    command = ["train", "quickstart", "--out", tmp_path / "run", f"model={model}", "steps=1", "tasks.held_out=0"]
    command += ["engine.max_model_len=128"]
    assert "trust_remote_code" in rollout(*command).stderr
    run = start(*command, "trust_remote_code=true", HF_MODULES_CACHE=str(tmp_path / "modules"))
    errors = run.communicate()[1]
    assert run.returncode == 0, errors
    assert metrics_of(tmp_path / "run")[-1]["logprob_gap"] < 1e-4
