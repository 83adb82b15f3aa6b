import sys

import numpy as np
import pytest

from engine_launcher import EngineSpec, kinds
from engine_launcher.kinds import Replica, command_for, resolve
from engine_launcher.untie import tied_names, write_untied
from rollout import RolloutError
from tests.support.models import Reference, build_model


@pytest.mark.parametrize(
    ("gpus", "has_vllm", "kind", "dtype"),
    [(0, True, "embedded", "float32"), (1, False, "embedded", "bfloat16"), (1, True, "vllm", "bfloat16")],
)
def test_vllm_is_the_default_only_with_a_gpu_and_vllm(monkeypatch, gpus, has_vllm, kind, dtype):
    monkeypatch.setattr(kinds, "_has_package", lambda python, package: package != "vllm" or has_vllm)
    spec = resolve(EngineSpec(model="m"), gpus, cores=2)
    assert (spec.kind, spec.dtype, spec.gpus) == (kind, dtype, gpus)


@pytest.mark.parametrize(("gpus", "replicas", "share"), [(4, 2, 1), (1, 2, 0.5), (2, 3, 0.5), (1, 3, 0.33)])
def test_replicas_divide_gpus_and_cores(gpus, replicas, share):
    spec = resolve(EngineSpec(model="m", kind="embedded", replicas=replicas), gpus, cores=6)
    assert (spec.gpus, spec.threads) == (share, 6 // replicas)


@pytest.mark.parametrize(
    ("gpus", "flags"), [(0.5, "--gpu-memory-utilization 0.425"), (4.0, "--tensor-parallel-size 4")]
)
def test_vllm_gets_its_share_of_gpus_its_own_seed_and_the_users_flags_last(gpus, flags):
    spec = EngineSpec(model="m", kind="vllm", gpus=gpus, seed=5, args=("--max-num-seqs", "7"))
    line = " ".join(command_for(Replica(spec, 2, "m", "secret"), 1234).arguments)
    assert flags in line and "--seed 7" in line and line.endswith("--max-num-seqs 7") and "secret" not in line


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"kind": "vlm"}, "Did you mean 'vllm'"),
        ({"gpus": 1.5}, "whole number"),
        ({"args": ("--api_key=x",)}, "ROLLOUT_API_KEY"),
        ({"args": "--x y"}, "list of strings"),
        ({"python": "/no/python"}, "not a program"),
        ({"kind": "embedded", "gpus": 2}, "one GPU"),
        ({"kind": "vllm", "python": sys.executable}, "engine.python"),
    ],
)
def test_a_bad_spec_says_what_to_change(settings, message):
    with pytest.raises(RolloutError, match=message):
        resolve(EngineSpec(model="m", **settings), 2, 2)


@pytest.mark.parametrize("shard_size", ["1GB", "100KB"])
def test_an_untied_copy_is_the_same_model_with_its_own_head(reference, tmp_path, shard_size):
    source, target = tmp_path / "source", tmp_path / "target"
    reference.model.save_pretrained(source, max_shard_size=shard_size)
    target.mkdir()
    write_untied(source, target, tied_names(str(source)))
    untied = Reference(target)
    assert untied.model.lm_head.weight is not untied.model.get_input_embeddings().weight
    np.testing.assert_array_equal(untied([5, 6, 7]), reference([5, 6, 7]))
    assert tied_names(build_model(tmp_path / "own", tie_word_embeddings=False)) == {}
