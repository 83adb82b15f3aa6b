"""How each kind of engine is started."""

import sys

from engine_launcher.kinds import embedded, sglang, vllm
from engine_launcher.kinds.base import Command, Replica
from rollout.fleet import LOOPBACK_COLLECTIVES

KINDS = {"embedded": embedded.KIND, "vllm": vllm.KIND, "sglang": sglang.KIND}
# For "auto": the first of these that is installed. Without a GPU, the last.
PREFERRED = ("vllm", "embedded")


def command_for(replica: Replica, port: int) -> Command:
    spec = replica.spec
    arguments, environment = KINDS[spec.kind].command(replica, port)
    return Command(
        # -P keeps files in the working directory from shadowing the engine's modules.
        [spec.python or sys.executable, "-P", *arguments, *spec.args],
        {
            "OMP_NUM_THREADS": str(spec.threads),
            **LOOPBACK_COLLECTIVES,
            "DO_NOT_TRACK": "1",
            "PYTHONUNBUFFERED": "1",
            **environment,
        },
    )
