"""Engines and each way for weights in bfloat16, sharing a GPU with the trainer if there is one, or on the CPU."""

import importlib.util
import os
import time
from pathlib import Path

import numpy as np
import pytest
import torch

from engine_launcher import EngineSpec, launch, ray_cluster
from engine_launcher.conformance.models import Reference, build_model
from rollout import BlockingClient, Sampling
from tests.support.gradients import unclipped, uneven_batch
from tests.support.updates import proven
from trainer_bridge import RayTrainer

ON_GPU = torch.cuda.is_available()
DEVICE = torch.cuda.get_device_name() if ON_GPU else "CPU"
GPU_SHARE = 0.4 if ON_GPU else 0
PROMPT = list(range(50, 150))
SAMPLING = Sampling(max_tokens=64, ignore_eos=True, temperature=0.8)
# About four times the mean logprob gap on a CPU.
LIMIT = 0.1


def vllm_settings():
    if importlib.util.find_spec("vllm"):
        return {"args": ("--enforce-eager",)}
    if ON_GPU or not Path(python := os.environ.get("ROLLOUT_VLLM_PYTHON", "")).is_file():
        pytest.skip("vLLM is not installed")
    return {"python": python}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return build_model(tmp_path_factory.mktemp("model"), model_type="qwen3")


@pytest.fixture(
    scope="module",
    params=[pytest.param("embedded", marks=pytest.mark.faults), pytest.param("vllm", marks=pytest.mark.vllm)],
)
def engines(request, model, tmp_path_factory):
    settings = vllm_settings() if request.param == "vllm" else {}
    spec = EngineSpec(model=model, kind=request.param, dtype="bfloat16", gpus=GPU_SHARE, threads=1, **settings)
    with ray_cluster(), launch(spec, log_dir=tmp_path_factory.mktemp("logs")) as engines:
        yield engines


@pytest.fixture(scope="module")
def trainer(engines, model):
    with RayTrainer(unclipped(model, dtype="bfloat16", gpus=GPU_SHARE, learning_rate=0.01)) as trainer:
        yield trainer


def gap_to(completion, logprobs):
    expected = logprobs([*PROMPT, *completion.token_ids.tolist()], SAMPLING.temperature)
    return np.abs(expected[-SAMPLING.max_tokens :] - completion.logprobs).mean()


def test_logprobs_are_near_those_in_float32(engines, model):
    with BlockingClient(engines) as client:
        client.load_weights(model, 0)
        start = time.perf_counter()
        completion = client.generate(PROMPT, SAMPLING)
    seconds, gap = time.perf_counter() - start, gap_to(completion, Reference(model))
    print(f"{engines.spec.kind} on {DEVICE}: {SAMPLING.max_tokens} tokens in {seconds:.2f} s, logprob gap {gap:.2g}")
    assert 0 < gap < LIMIT


@pytest.mark.parametrize("transport", ["memory", "broadcast", "files"])
def test_an_update_takes_effect(engines, trainer, tmp_path, caplog, transport):
    with BlockingClient(engines) as client, proven(client, trainer, tmp_path, transport, temperature=0.8) as weights:
        before = client.generate(PROMPT, SAMPLING)
        trainer.step(uneven_batch(groups=2))
        start = time.perf_counter()
        update = weights.publish(1)
        seconds, after = time.perf_counter() - start, client.generate(PROMPT, SAMPLING)
        gap, calibrated = gap_to(after, trainer.logprobs), weights._calibration.gap
        print(
            f"{transport} to {engines.spec.kind} on {DEVICE}: a checked update in {seconds:.2f} s, "
            f"logprob gap {gap:.2g}, calibrated gap {calibrated:.2g}"
        )
        assert not update.left_out and set(after.versions) == {1}
        assert weights._audit.vouches, "checksums cover too few tensors"
        assert gap < LIMIT < gap_to(before, trainer.logprobs)
    # NCCL needs two GPUs. Anything else, such as CUDA IPC that gave way to host memory, is a fault.
    assert all("broadcast with Gloo" in record.message for record in caplog.records), caplog.text
