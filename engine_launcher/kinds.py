"""How each kind of engine is started."""

import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import msgspec

from engine_launcher.spec import EngineSpec
from rollout.errors import InputError, require

HOST = "127.0.0.1"
# Above the client's, so that the client is the one that closes an idle socket.
KEEPALIVE_SECONDS = 75
# The share of its GPU's memory that an engine takes.
GPU_MEMORY_SHARE = 0.85


class Replica(NamedTuple):
    """One engine process. `spec` has no "auto" or unset value left, and `weights` is what it loads."""

    spec: EngineSpec
    number: int
    weights: str
    api_key: str | None


class Command(NamedTuple):
    arguments: list[str]
    environment: dict[str, str]


class Kind(NamedTuple):
    # What must be importable in the engine's environment.
    package: str
    command: Callable[[Replica, int], Command]
    tensor_parallel: bool
    # Whether reloading tied weights leaves the engine with its old output head.
    needs_untied_weights: bool


def _shared_flags(replica: Replica, port: int) -> list[str]:
    spec = replica.spec
    flags = ["--host", HOST, "--port", str(port), "--dtype", spec.dtype]
    flags += ["--seed", str((spec.seed + replica.number) % 2**32)]
    if spec.max_model_len:
        flags += ["--max-model-len", str(spec.max_model_len)]
    return flags


def _embedded_command(replica: Replica, port: int) -> Command:
    arguments = ["-m", "engine_launcher.embedded", replica.weights, *_shared_flags(replica, port)]
    return Command(arguments, {"ROLLOUT_API_KEY": replica.api_key or ""})


def _vllm_command(replica: Replica, port: int) -> Command:
    spec = replica.spec
    arguments = [
        *("-m", "vllm.entrypoints.cli.main", "serve", replica.weights),
        *_shared_flags(replica, port),
        *("--served-model-name", spec.model),
        "--enable-scale-out",
        # Otherwise the model's generation config supplies top-k, penalties and a length limit.
        *("--generation-config", "vllm"),
        # Otherwise logprobs leave out the temperature.
        *("--logprobs-mode", "processed_logprobs"),
        "--disable-uvicorn-access-log",
    ]
    environment = {
        "VLLM_SERVER_DEV_MODE": "1",
        "VLLM_HOST_IP": HOST,
        "VLLM_HTTP_TIMEOUT_KEEP_ALIVE": str(KEEPALIVE_SECONDS),
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_API_KEY": replica.api_key or "",
    }
    if spec.gpus:
        arguments += ["--gpu-memory-utilization", f"{GPU_MEMORY_SHARE * min(spec.gpus, 1):.3g}"]
        if spec.gpus > 1:
            # The actor already holds the GPUs, so vLLM must not ask Ray for them again.
            arguments += [
                "--tensor-parallel-size",
                str(int(spec.gpus)),
                "--distributed-executor-backend",
                "mp",
            ]
    else:
        # On a CPU, vLLM dies when it splits the prompt of a seeded request over two steps.
        arguments += ["--enforce-eager", "--no-enable-chunked-prefill"]
        environment["VLLM_CPU_OMP_THREADS_BIND"] = "nobind"
        environment["VLLM_CPU_KVCACHE_SPACE"] = os.environ.get("VLLM_CPU_KVCACHE_SPACE", "2")
    return Command(arguments, environment)


KINDS = {
    "embedded": Kind("engine_launcher", _embedded_command, tensor_parallel=False, needs_untied_weights=False),
    "vllm": Kind("vllm", _vllm_command, tensor_parallel=True, needs_untied_weights=True),
}


def command_for(replica: Replica, port: int) -> Command:
    spec = replica.spec
    arguments, environment = KINDS[spec.kind].command(replica, port)
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    return Command(
        # -P keeps files in the working directory from shadowing the engine's modules.
        [spec.python or sys.executable, "-P", *arguments, *spec.args],
        {
            "OMP_NUM_THREADS": str(spec.threads),
            "GLOO_SOCKET_IFNAME": loopback,
            "NCCL_SOCKET_IFNAME": loopback,
            "DO_NOT_TRACK": "1",
            "PYTHONUNBUFFERED": "1",
            **environment,
        },
    )


def resolve(spec: EngineSpec, node_gpus: float, cores: int) -> EngineSpec:
    """`spec` with every choice made, for a machine that has `node_gpus` and `cores`."""
    python = _find_python(spec.python)
    gpus = default_gpu_share(node_gpus, spec.replicas) if spec.gpus is None else spec.gpus
    kind = spec.kind
    if kind == "auto":
        kind = "vllm" if gpus and _has_package(python, KINDS["vllm"].package) else "embedded"
    check_environment(msgspec.structs.replace(spec, kind=kind))
    require(gpus <= 1 or KINDS[kind].tensor_parallel, f"the {kind} engine runs on one GPU: use more replicas")
    model = os.fspath(spec.model)
    return msgspec.structs.replace(
        spec,
        model=str(Path(model).resolve()) if Path(model).is_dir() else model,
        kind=kind,
        gpus=gpus,
        python=python,
        threads=spec.threads or max(1, cores // spec.replicas),
        dtype=spec.dtype if spec.dtype != "auto" else "bfloat16" if gpus else "float32",
    )


def check_environment(spec: EngineSpec) -> None:
    python = _find_python(spec.python)
    if kind := KINDS.get(spec.kind):
        require(
            _has_package(python, kind.package),
            f"the {spec.kind} engine needs {kind.package}, which {python} cannot import: install it there, "
            "or set engine.python to the interpreter of an environment that has it",
        )


def default_gpu_share(gpus: float, users: int) -> float:
    """One GPU each, or the largest share that lets `users` fit."""
    if gpus < 1:
        return int(100 * gpus / users) / 100
    users_per_gpu = -(-users // int(gpus))
    return int(100 / users_per_gpu) / 100


def _find_python(python: str | None) -> str:
    if python is None:
        return sys.executable
    found = shutil.which(python)
    if found is None:
        raise InputError(f"engine.python: {python} is not a program. Give an interpreter, like env/bin/python")
    # Not resolved: following a virtual environment's link would leave that environment.
    return str(Path(found).absolute())


def _has_package(python: str, package: str) -> bool:
    script = "import importlib.util, sys; sys.exit(importlib.util.find_spec(sys.argv[1]) is None)"
    return subprocess.run([python, "-P", "-c", script, package], capture_output=True).returncode == 0
