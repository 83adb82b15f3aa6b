import json
import pickle
import shutil
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file
from torch.testing import assert_close

from engine_launcher.conformance.models import Reference
from rollout import InputError
from tests.support.gradients import adam_means, rewrite_as_format_1, unclipped, uneven_batch
from trainer_bridge import PPOTrainer
from trainer_bridge.ppo.storage import optimizer_files, weight_files

PROBE = [5, 6, 7, 8]


@pytest.fixture
def trainer(tiny_model, monkeypatch):
    monkeypatch.setattr(optimizer_files, "SMALLEST_FILE_BYTES", 1)
    trainer = PPOTrainer(unclipped(tiny_model))
    trainer.step(uneven_batch(groups=1))
    return trainer


def test_nothing_in_a_checkpoint_is_pickled_and_resuming_unpickles_nothing(trainer, tiny_model, tmp_path, monkeypatch):
    trainer.save_checkpoint(tmp_path)
    for file in filter(Path.is_file, tmp_path.rglob("*")):
        if file.suffix == ".safetensors":
            assert safe_open(file, "pt").keys()
        elif file.suffix != ".jinja":
            assert file.suffix == ".json" and json.loads(file.read_text())
    resumed = PPOTrainer(unclipped(tiny_model))
    with monkeypatch.context() as patch:
        for module, name in ((pickle, "load"), (pickle, "loads"), (pickle, "Unpickler"), (torch, "load")):
            patch.setattr(module, name, lambda *_, **__: pytest.fail("unpickled"))
        resumed.load_checkpoint(tmp_path)
    assert_close(adam_means(resumed), adam_means(trainer), atol=0, rtol=0)


@pytest.mark.parametrize("format_1", [False, True])
def test_a_checkpoint_from_before_the_first_step_resets_the_optimizer(trainer, tiny_model, tmp_path, format_1):
    PPOTrainer(unclipped(tiny_model)).save_checkpoint(tmp_path)
    if format_1:
        rewrite_as_format_1(tmp_path)
    trainer.load_checkpoint(tmp_path)
    assert adam_means(trainer) == {}


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (Path.unlink, "lacks some of the optimizer's"),
        (lambda file: file.write_bytes(file.read_bytes()[:-1]), "damaged"),
    ],
    ids=["lost", "cut"],
)
def test_one_bad_file_of_the_optimizers_is_refused(trainer, tmp_path, damage, message):
    trainer.save_checkpoint(tmp_path)
    _, file, *_ = sorted(tmp_path.glob("trainer/optimizer/*.safetensors"))
    damage(file)
    with pytest.raises(InputError, match=message):
        trainer.load_checkpoint(tmp_path)


def test_a_checkpoint_is_not_written_over_another(trainer, tmp_path):
    trainer.save_checkpoint(tmp_path)
    with pytest.raises(InputError, match="already holds a checkpoint"):
        trainer.save_checkpoint(tmp_path)


def test_a_failure_to_write_the_optimizer_is_an_ordinary_error(trainer, tmp_path):
    (tmp_path / "trainer").touch()
    with pytest.raises(NotADirectoryError):
        trainer.save_checkpoint(tmp_path)


def test_a_large_export_is_split_into_files_that_transformers_loads(trainer, tmp_path, monkeypatch):
    monkeypatch.setattr(weight_files, "LARGEST_FILE", "100KB")
    trainer.save_weights(tmp_path)
    assert len(list(tmp_path.glob("model-*.safetensors"))) > 1 and not (tmp_path / "model.safetensors").exists()
    assert trainer.logprobs(PROBE) == pytest.approx(Reference(tmp_path)(PROBE), abs=1e-4)


def test_tensors_of_any_dtype_and_shape_are_written_as_the_library_reads_them(tmp_path):
    tensors = {
        "odd": torch.tensor([True, False, True]),
        "scalar": torch.tensor(7),
        "empty": torch.zeros(0, 3),
        "transposed": torch.randn(3, 5).bfloat16().T,
        "strided": torch.randn(6)[::2],
    }
    weight_files.write_weights(tmp_path, {name: own.to("meta") for name, own in tensors.items()}, tensors.items())
    assert_close(load_file(tmp_path / "model.safetensors"), tensors, atol=0, rtol=0)


def test_saving_over_a_folder_changes_no_model_that_was_loaded_from_it(tiny_model, tmp_path):
    folder, token_ids = shutil.copytree(tiny_model, tmp_path / "model"), list(range(40, 70))
    trainer, other = (PPOTrainer(unclipped(str(folder))) for _ in range(2))
    before = other.logprobs(token_ids)
    trainer.step(uneven_batch())
    trainer.save_weights(folder)
    assert other.logprobs(token_ids) == before != trainer.logprobs(token_ids)
    assert PPOTrainer(unclipped(str(folder))).logprobs(token_ids) == pytest.approx(trainer.logprobs(token_ids))
