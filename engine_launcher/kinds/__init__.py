"""The command line and environment that start each kind of engine.

An engine's flags appear in its module here, and nowhere else. They make its logprobs those of the sampled distribution.
"""

import importlib
import sys

from engine_launcher.kinds.base import Command, Kind, ReplicaConfig
from engine_launcher.spec import KIND_NAMES
from rollout.fleet import collective_interfaces

KINDS: dict[str, Kind] = {name: importlib.import_module(f"{__name__}.{name}").KIND for name in KIND_NAMES}
# For "auto": the first of these that is installed. Without a GPU, the last.
PREFERRED = ("vllm", "embedded")


def command_for(replica: ReplicaConfig, port: int) -> Command:
    spec = replica.spec
    arguments, environment = KINDS[spec.kind].command(replica, port)
    return Command(
        # -P keeps files in the working directory from shadowing the engine's modules.
        [spec.python or sys.executable, "-P", *arguments, *spec.args],
        {
            "OMP_NUM_THREADS": str(spec.threads),
            **collective_interfaces(replica.environment),
            "DO_NOT_TRACK": "1",
            "PYTHONUNBUFFERED": "1",
            **environment,
        },
    )
