"""The command line and environment that start SGLang."""

import secrets
import tempfile
from pathlib import Path

from engine_launcher.kinds.base import HOST, KEEPALIVE_SECONDS, Command, Kind, ReplicaConfig

# SGLang takes keys only as flags. They are added inside its process, where `ps` does not show them.
RUN_WITH_KEY = (
    "import os, runpy, sys; sys.argv += os.environ.pop('ROLLOUT_KEY_FLAGS').splitlines();"
    "runpy.run_module('sglang.launch_server', run_name='__main__', alter_sys=True)"
)
CPU_CACHE_TOKENS = 16384


def command(replica: ReplicaConfig, port: int) -> Command:
    spec = replica.spec
    arguments = [
        *("-c", RUN_WITH_KEY, "--model-path", replica.weights),
        *("--host", replica.host, "--port", str(port), "--dtype", spec.dtype, "--random-seed", replica.seed),
        *("--log-level-http", "warning"),
    ]
    # Through a file, because a rendezvous port would listen on every interface.
    rendezvous = Path(tempfile.gettempdir(), f"rollout-sglang-{secrets.token_hex(8)}")
    keys = {"--api-key": replica.api_key, "--admin-api-key": replica.admin_key}
    environment = {
        "ROLLOUT_KEY_FLAGS": "\n".join(f"{flag}={key}" for flag, key in keys.items() if key),
        "SGLANG_HOST_IP": HOST,
        "SGLANG_TIMEOUT_KEEP_ALIVE": str(KEEPALIVE_SECONDS),
        "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": rendezvous.as_uri(),
    }
    if spec.trust_remote_code:
        arguments.append("--trust-remote-code")
    if spec.max_model_len:
        arguments += ["--context-length", str(spec.max_model_len)]
    if spec.gpus:
        arguments += ["--mem-fraction-static", replica.gpu_memory_share, "--tp-size", str(max(1, int(spec.gpus)))]
    else:
        arguments += ["--device", "cpu", "--attention-backend", "torch_native", "--model-impl", "transformers"]
        arguments += ["--sleep-on-idle", "--max-total-tokens", str(max(CPU_CACHE_TOKENS, spec.max_model_len or 0))]
    return Command(arguments, environment)


KIND = Kind("sglang", command, loads_adapters=False, can_sleep=False, needs_admin_key=True)
