"""Runs the `rollout` command. A new process takes ten seconds to import torch, so most tests run it in their own."""

import contextlib
import io
import json
import os
import signal
import subprocess
import sys
from unittest import mock

from rollout_cli.main import main


def rollout(*arguments):
    """Runs the command in this process. The result's `stderr` has only the message that it exits with."""
    stdout, code = io.StringIO(), 0
    with contextlib.ExitStack() as stack:
        stack.callback(signal.signal, signal.SIGTERM, signal.getsignal(signal.SIGTERM))
        stack.enter_context(mock.patch.multiple(sys, argv=["rollout", *map(str, arguments)], path=sys.path[:]))
        stack.enter_context(contextlib.redirect_stdout(stdout))
        try:
            main()
        except SystemExit as stop:
            code = stop.code or 0
    code, stderr = (1, f"{code}\n") if isinstance(code, str) else (code, "")
    return subprocess.CompletedProcess(arguments, code, stdout.getvalue(), stderr)


def python(*arguments):
    return subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True)


def start(*arguments, **environment):
    """Starts the command in a process group of its own."""
    return subprocess.Popen(
        [sys.executable, "-m", "rollout_cli", *map(str, arguments)],
        env={**os.environ, **environment},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )


def metrics_of(out):
    return [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
