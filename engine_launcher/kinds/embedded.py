"""The command line and environment that start the embedded engine."""

from engine_launcher.kinds.base import Command, Kind, ReplicaConfig


def command(replica: ReplicaConfig, port: int) -> Command:
    spec = replica.spec
    arguments = ["-m", "engine_launcher.embedded", replica.weights]
    arguments += ["--host", replica.host, "--port", str(port), "--dtype", spec.dtype, "--seed", replica.seed]
    if spec.trust_remote_code:
        arguments.append("--trust-remote-code")
    if spec.max_model_len:
        arguments += ["--max-model-len", str(spec.max_model_len)]
    return Command(arguments, {"ROLLOUT_API_KEY": replica.api_key or ""})


KIND = Kind("engine_launcher", command, tensor_parallel=False)
