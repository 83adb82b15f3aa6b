"""Three workers, whose shards are uneven or empty, against one worker in this process."""

import resource
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from engine_launcher import ray_cluster
from engine_launcher.conformance.models import Reference
from rollout import InputError
from tests.support.families import FAMILIES, build_family
from tests.support.gradients import adam_means, optimizer_state, rewrite_as_format_1, unclipped, uneven_batch
from trainer_bridge import PPOTrainer, RayTrainer
from trainer_bridge.ppo.policy import Sample
from trainer_bridge.ppo.storage.sharded_model import ShardedModel

pytestmark = pytest.mark.faults
PROBE = list(range(40, 70))
FORMAT_1 = Path(__file__).parents[3] / "compatibility/format-1"


@pytest.fixture(scope="module")
def three(tiny_model):
    with ray_cluster(cpus=2, gpus=0), RayTrainer(unclipped(tiny_model, workers=3)) as trainer:
        yield trainer


def read_and_load(_, model, other):
    """Runs in the workers, where a new trainer takes a second, and new workers would take ten."""
    trainer = PPOTrainer(unclipped(model, workers=3))
    first = trainer.logprobs(PROBE), {name: own.clone() for name, own in trainer.named_weights(torch.bfloat16)}
    trainer.load_weights(other)
    return first, (trainer.logprobs(PROBE), dict(trainer.named_weights()))


def rewrite(model, change):
    file = Path(model, "model.safetensors")
    save_file(change({name: own.clone() for name, own in load_file(file).items()}), file, {"format": "pt"})


def assert_same_as_one_worker(three, model, other):
    one = PPOTrainer(unclipped(model))
    expected = [(one.logprobs(PROBE), {name: own.clone() for name, own in one.named_weights(torch.bfloat16)})]
    one.load_weights(other)
    expected.append((one.logprobs(PROBE), dict(one.named_weights())))
    for found in three._on_workers(read_and_load, model, other):
        for (logprobs, weights), (alone, whole) in zip(found, expected, strict=True):
            assert logprobs == pytest.approx(alone, abs=1e-4) and list(weights) == list(whole)
            assert_close(weights, whole, atol=0, rtol=0)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_is_read_loaded_and_exported_as_by_one_worker(three, tmp_path, family):
    model, other = (build_family(tmp_path / name, family) for name in ("model", "other"))
    rewrite(other, lambda stored: {name: (0.9 * own).bfloat16() for name, own in stored.items()})
    assert_same_as_one_worker(three, model, other)


def test_a_head_that_differs_from_its_tied_embeddings_and_unused_tensors_are_kept(three, tmp_path):
    model = build_family(tmp_path, "qwen3")
    extra = {
        "lm_head.weight": torch.randn(load_file(tmp_path / "model.safetensors")["model.embed_tokens.weight"].shape)
    }
    rewrite(model, lambda stored: stored | extra | {"mtp.fc.weight": torch.randn(4, 4), "mtp.count": torch.tensor(3)})
    assert_same_as_one_worker(three, model, model)


def test_a_model_that_lacks_a_layers_weight_is_refused(three, tmp_path):
    model = build_family(tmp_path, "qwen3")
    rewrite(model, lambda stored: {name: own for name, own in stored.items() if "1.mlp.up_proj" not in name})
    with pytest.raises(InputError, match="lacks 1 of the model's weights"):
        three.load_weights(model)


def whole_layers(trainer, model):
    """The layers that hold their weights: after reading, as each one runs, and afterwards."""
    sharded, seen = ShardedModel(model, False, trainer._worker_group), []
    layers = sharded.model.model.layers

    def look(*_):
        seen.append([any(own.untyped_storage().nbytes() > 4 for own in layer.parameters()) for layer in layers])

    look()
    for layer in layers:
        layer.mlp.register_forward_hook(look)
    with sharded.running(), torch.no_grad():
        sharded.model(torch.tensor([PROBE]))
    look()
    return seen


def test_a_worker_holds_one_whole_layer_at_most(three, tmp_path):
    expected = [[False, False], [True, False], [False, True], [False, False]]
    assert three._on_workers(whole_layers, build_family(tmp_path, "qwen3_moe")) == [expected] * 3


def test_a_checkpoint_of_either_format_resumes_on_another_number_of_workers(three, tiny_model, tmp_path):
    one = PPOTrainer(unclipped(tiny_model))
    for index, (source, target) in enumerate([(three, one), (one, three), (one, three)]):
        source.step(uneven_batch(index, groups=1))
        source.save_checkpoint(folder := tmp_path / str(index))
        if index == 2:
            rewrite_as_format_1(folder)
        target.load_checkpoint(folder)
        assert_close(adam_means(target), adam_means(source), atol=0, rtol=0)


def resume(_, model, checkpoint, copy):
    trainer = PPOTrainer(unclipped(model, workers=3))
    trainer.load_checkpoint(checkpoint)
    trainer.save_checkpoint(copy)


def test_the_first_releases_checkpoint_resumes_on_three_workers_bit_for_bit(three, tmp_path):
    old = FORMAT_1 / "run/checkpoints/step-000002"
    three._on_workers(resume, str(FORMAT_1 / "model"), old, tmp_path)
    assert_close(optimizer_state(tmp_path), load_file(old / "trainer/optimizer.safetensors"), atol=0, rtol=0)
    for name in ("model.safetensors", "value_head/weights.safetensors"):
        assert_close(load_file(tmp_path / name), load_file(old / name), atol=0, rtol=0)


def test_every_weight_is_sharded_again_after_a_step_and_after_scoring(three):
    for call in (lambda: three.step(uneven_batch(groups=1)), lambda: three.logprobs(PROBE)):
        call()
        assert all(three._on_workers(lambda own: all(hasattr(each, "to_local") for each in own.policy.parameters())))


def test_weights_load_after_a_pass_that_never_went_backward(three, other_model):
    def abandon_a_pass(trainer):
        trainer.policy({0: Sample.all_sampled(np.array(PROBE))})

    three._on_workers(abandon_a_pass)
    three.load_weights(other_model)
    assert three.logprobs(PROBE) == pytest.approx(Reference(other_model)(PROBE), abs=1e-4)


def kept_after_freeing(_):
    """Frees large tensors that lie between small ones, after a larger one has raised glibc's own threshold."""
    torch.ones(2**22)
    before = psutil.Process().memory_info().rss
    large, small = zip(*[(torch.ones(2**20), torch.ones(2**14)) for _ in range(32)], strict=True)
    del large
    return psutil.Process().memory_info().rss - before - sum(own.nbytes for own in small)


def test_a_worker_gives_freed_layers_back_to_the_system(three):
    assert max(three._on_workers(kept_after_freeing)) < 2**24


def test_the_workers_outlive_a_failure_to_write(three, tmp_path):
    def limit_files(_, size):
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))

    (tmp_path / "model.safetensors").write_text("earlier")
    three._on_workers(limit_files, 50_000)
    try:
        with pytest.raises(OSError, match="File too large"):
            three.save_weights(tmp_path)
    finally:
        three._on_workers(limit_files, resource.RLIM_INFINITY)
    assert (tmp_path / "model.safetensors").read_text() == "earlier" and not list(tmp_path.glob(".*"))
    assert len(three.logprobs(PROBE)) == len(PROBE) - 1
