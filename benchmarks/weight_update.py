"""The time of a weight update on vLLM's CPU build, against that of another checkout in the same run."""

import argparse
import json
import os
import subprocess
import sys
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path

from benchmarks.report import print_machine, print_ratio, spread

ROOT = Path(__file__).parents[1]
TARGETS = {"transfer": "0.5 of 5daf1d8", "checked update": "0.8 of 5daf1d8"}


class Updates:
    """A process with one checkout's trainer and engine, which makes an update when it is asked to."""

    def __init__(self, stack: ExitStack, checkout: Path, *arguments: str) -> None:
        command = [sys.executable, str(ROOT / "benchmarks" / "weight_update_loop.py"), str(checkout), *arguments]
        environment = os.environ | {"PYTHONPATH": str(checkout)}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        # Ray's workers import from the current folder first.
        process = subprocess.Popen(command, env=environment, cwd=checkout, text=True, **pipes)
        self._process = stack.enter_context(process)
        for kind in TARGETS:
            self.seconds_of(kind)

    def seconds_of(self, kind: str) -> float:
        print(kind, file=self._process.stdin, flush=True)
        return json.loads(self._process.stdout.readline())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", required=True, help="that of vLLM's environment")
    parser.add_argument("--compare", type=Path, required=True, metavar="CHECKOUT", help="a git worktree of 5daf1d8")
    parser.add_argument("--transports", nargs="+", default=["memory"])
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    seconds: dict[tuple[str, str], list[float]] = defaultdict(list)
    with ExitStack() as stack:
        loops = {name: Updates(stack, ROOT, options.python, name) for name in options.transports}
        loops["other"] = Updates(stack, options.compare.resolve(), options.python)
        for _ in range(options.rounds):
            for kind in TARGETS:
                for name, loop in loops.items():
                    seconds[name, kind].append(loop.seconds_of(kind))
    print_machine()
    for (name, kind), values in seconds.items():
        print(f"{kind}, {name}: {spread(values)} s")
    for name in options.transports:
        for kind, target in TARGETS.items():
            print_ratio(f"{kind}, {name} / other", seconds[name, kind], seconds["other", kind], target)


if __name__ == "__main__":
    main()
