"""Seconds until the command has printed its help, and until the client is imported, in fresh processes."""

import subprocess
import sys
import time

from benchmarks.report import print_machine, spread

ROUNDS = 9
COMMANDS = {"rollout --help": ["-m", "rollout_cli", "--help"], "import rollout": ["-c", "import rollout"]}


def seconds(arguments):
    start = time.perf_counter()
    subprocess.run([sys.executable, *arguments], check=True, capture_output=True)
    return time.perf_counter() - start


if __name__ == "__main__":
    print_machine()
    for name, arguments in COMMANDS.items():
        print(f"{name}: {spread([seconds(arguments) for _ in range(ROUNDS)])} s; target under 1")
