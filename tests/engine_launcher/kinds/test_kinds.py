import importlib.metadata
import json
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open

from engine_launcher import EngineSpec
from engine_launcher.conformance.models import Reference, build_model
from engine_launcher.kinds import KINDS, command_for
from engine_launcher.kinds.base import ReplicaConfig
from engine_launcher.resolve import resolve
from engine_launcher.weights.untie import tied_names, write_untied
from rollout import InputError, RolloutError
from tests.support.families import FamilyReference, build_family


@pytest.mark.parametrize(
    ("gpus", "has_vllm", "kind", "dtype"),
    [(0, True, "embedded", "float32"), (1, False, "embedded", "bfloat16"), (1, True, "vllm", "bfloat16")],
)
def test_vllm_is_the_default_only_with_a_gpu_and_vllm(monkeypatch, gpus, has_vllm, kind, dtype):
    monkeypatch.setattr("engine_launcher.resolve._has_package", lambda python, package: package != "vllm" or has_vllm)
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
    line = " ".join(command_for(ReplicaConfig(spec, 2, "m", "secret", None, {}), 1234).arguments)
    assert flags in line and "--seed 7" in line and line.endswith("--max-num-seqs 7") and "secret" not in line


@pytest.mark.parametrize("kind", ["embedded", "vllm", "sglang"])
@pytest.mark.parametrize("trusts", [False, True])
def test_an_engine_trusts_a_models_code_only_on_request(kind, trusts):
    spec = EngineSpec(model="m", kind=kind, gpus=1, trust_remote_code=trusts)
    assert ("--trust-remote-code" in command_for(ReplicaConfig(spec, 0, "m", None, None, {}), 1234).arguments) == trusts


def test_vllm_on_a_cpu_gets_linear_attention_only_in_bfloat16(tmp_path, monkeypatch):
    monkeypatch.setattr("engine_launcher.resolve._has_package", lambda python, package: True)
    model = build_family(tmp_path, "qwen3_5")
    dtypes = [resolve(EngineSpec(model=model, kind=kind), 0, 2).dtype for kind in ("vllm", "embedded")]
    assert dtypes == ["bfloat16", "float32"]
    with pytest.raises(RolloutError, match="only in bfloat16: unset dtype"):
        resolve(EngineSpec(model=model, kind="vllm", dtype="float32"), 0, 2)


@pytest.mark.parametrize(("setting", "expected"), [({}, "true"), ({"attn_temperature_tuning": False}, "false")])
def test_vllm_scales_the_attention_of_llama_4_as_its_config_says(setting, expected):
    spec, config = EngineSpec(model="m", kind="vllm", gpus=1), {"model_type": "llama4", "text_config": setting}
    line = " ".join(command_for(ReplicaConfig(spec, 0, "m", None, None, {}, model_config=config), 1234).arguments)
    assert f'--override-generation-config {{"attn_temperature_tuning": {expected}}}' in line


def command_of(kind, environment=None, config=None, **settings):
    spec = EngineSpec(model="m", kind=kind, **{"gpus": 1} | settings)
    return command_for(ReplicaConfig(spec, 0, "m", None, None, environment or {}, model_config=config or {}), 1234)


def value_of(flag, command):
    return command.arguments[command.arguments.index(flag) + 1] if flag in command.arguments else None


@pytest.mark.parametrize(
    ("gpus", "free_gb", "share"), [(0.5, 80, "0.425"), (0.5, 46, "0.739"), (0.5, 20, "0.85"), (1, None, "0.85")]
)
def test_sglang_gets_its_share_of_the_whole_gpu_whatever_is_free(tmp_path, caplog, gpus, free_gb, share):
    (tmp_path / "torch.py").write_text(f"class cuda: mem_get_info = lambda: ({free_gb}, 80)")
    command = command_of("sglang", {"PYTHONPATH": str(tmp_path)}, gpus=gpus)
    assert value_of("--mem-fraction-static", command) == share
    assert ("less than its share" in caplog.text) == (free_gb == 20)


@pytest.mark.parametrize("kind", ["embedded", "vllm", "sglang"])
def test_collectives_keep_to_loopback_unless_the_user_names_an_interface(kind):
    environment = command_of(kind, {"NCCL_SOCKET_IFNAME": "ib0"}).environment
    assert environment["NCCL_SOCKET_IFNAME"] == "ib0" and environment["GLOO_SOCKET_IFNAME"] in ("lo", "lo0")


@pytest.mark.parametrize("sleeps", [False, True])
def test_sglang_keeps_its_weights_in_host_memory_only_if_it_sleeps(sleeps):
    arguments = command_of("sglang", sleeps=sleeps).arguments
    assert [flag in arguments for flag in ("--enable-memory-saver", "--enable-weights-cpu-backup")] == [sleeps] * 2


def test_our_plugin_is_added_to_those_that_sglang_may_load():
    assert "SGLANG_PLUGINS" not in command_of("sglang").environment
    environment = command_of("sglang", {"SGLANG_PLUGINS": "mine"}).environment
    (ours,) = importlib.metadata.distributions(name="rollout-sglang-plugin", path=environment["PYTHONPATH"].split(":"))
    assert set(environment["SGLANG_PLUGINS"].split(",")) == {"mine", *ours.entry_points.names}


def test_sglang_gets_its_keys_outside_the_command_line():
    command = command_for(ReplicaConfig(EngineSpec(model="m", kind="sglang", gpus=2), 0, "m", None, "secret", {}), 1234)
    assert "--tp-size 2" in " ".join(command.arguments) and "secret" not in " ".join(command.arguments)
    assert command.environment["ROLLOUT_KEY_FLAGS"] == "--admin-api-key=secret"


@pytest.mark.parametrize(
    ("allowed", "expected"), [({}, "mine,rollout"), ({"VLLM_PLUGINS": "routes"}, "routes,rollout")]
)
def test_our_plugin_is_added_to_those_that_vllm_would_have_loaded(tmp_path, allowed, expected):
    (tmp_path / "mine-1.dist-info").mkdir()
    points = "[vllm.general_plugins]\nmine = mine:register\n[vllm.endpoint_plugins]\nroutes = mine:Routes\n"
    (tmp_path / "mine-1.dist-info" / "entry_points.txt").write_text(points)
    replica = ReplicaConfig(
        EngineSpec(model="m", kind="vllm"), 0, "m", None, None, {"PYTHONPATH": str(tmp_path), **allowed}
    )
    environment = command_for(replica, 1234).environment
    assert environment["VLLM_PLUGINS"] == expected and environment["PYTHONPATH"].startswith(f"{tmp_path}:")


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


@pytest.mark.parametrize("original_names", [True, False])
@pytest.mark.parametrize(
    ("family", "heads"),
    [
        ("gemma3", ("lm_head.weight", "language_model.lm_head.weight")),
        ("mistral3", ("lm_head.weight", "language_model.lm_head.weight")),
        ("qwen3_5", ("lm_head.weight",) * 2),
        ("llama4", ("language_model.lm_head.weight",) * 2),
    ],
)
def test_a_model_with_a_nested_config_is_untied_under_either_naming(tmp_path, family, heads, original_names):
    source, target = tmp_path / "source", tmp_path / "target"
    tied = FamilyReference(build_family(tmp_path / "model", family, tie_word_embeddings=True))
    tied.model.save_pretrained(source, save_original_format=original_names)
    target.mkdir()
    write_untied(source, target, tied_names(str(source)))
    config, untied = json.loads((target / "config.json").read_text()), FamilyReference(target)
    assert config["tie_word_embeddings"] is config["text_config"]["tie_word_embeddings"] is False
    assert safe_open(Path(target, "untied-head.safetensors"), "pt").keys() == [heads[original_names]]
    assert untied.model.get_output_embeddings().weight is not untied.model.get_input_embeddings().weight
    np.testing.assert_array_equal(untied([5, 6, 7]), tied([5, 6, 7]))


@pytest.mark.parametrize(
    ("gpus", "args", "tensor_parallel", "api_servers"),
    [
        (2, (), "2", None),
        (2, ("-dp", "2"), "1", "1"),
        (8, ("--data_parallel_size=2", "-pp", "2"), "2", "1"),
        (4, ("-dp", "2", "--api-server-count", "4"), "2", "4"),
    ],
)
def test_tensor_parallelism_gets_the_gpus_that_other_parallelism_leaves(gpus, args, tensor_parallel, api_servers):
    command = command_of("vllm", gpus=gpus, args=args)
    assert value_of("--tensor-parallel-size", command) == tensor_parallel
    assert value_of("--api-server-count", command) == api_servers


@pytest.mark.parametrize(
    ("kind", "settings", "message"),
    [
        ("vllm", {"gpus": 1, "args": ("-dp", "2")}, "set gpus=2"),
        ("vllm", {"gpus": 3, "args": ("-pp=2",)}, "needs 2 GPUs"),
        ("vllm", {"gpus": 2, "args": ("-dp", "two")}, "1 or more"),
        ("vllm", {"gpus": 1, "args": ("-asc", "2"), "lora_rank": 8}, "several API servers"),
        ("vllm", {"gpus": 1, "args": ("--data-parallel-rank", "0")}, "set replicas"),
        ("sglang", {"gpus": 2, "args": ("--dp-size", "2")}, "set replicas"),
        ("sglang", {"gpus": 0, "lora_rank": 4, "plugin": False}, "set plugin=true"),
    ],
)
def test_parallelism_that_cannot_work_is_refused(kind, settings, message):
    with pytest.raises(InputError, match=message):
        KINDS[kind].check(EngineSpec(model="m", kind=kind, **settings))


def test_the_rust_front_end_is_off_where_it_would_skip_the_plugin():
    assert command_of("vllm", {"VLLM_USE_RUST_FRONTEND": "1"}).environment["VLLM_USE_RUST_FRONTEND"] == "0"
