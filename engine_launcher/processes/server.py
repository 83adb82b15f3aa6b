"""Starts a server as a supervised process group, and waits until it is ready."""

import contextlib
import http.client
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import psutil

from engine_launcher.kinds.base import HOST, Command
from engine_launcher.processes import watchdog
from engine_launcher.processes.output import OutputCopier
from rollout.errors import LaunchError

PORT_TRIES = 3
POLL_SECONDS = 0.1
LOG_TAIL_LINES = 40
LOG_TAIL_BYTES = 64_000


class ServerProcess:
    def __init__(self, command: Command, environment: Mapping[str, str], host: str, port: int, log: Path) -> None:
        self._host = host
        self.port = port
        self._log = log
        environment = {**environment, **command.environment}
        output = log.open("ab", buffering=0)
        self._log_start = output.tell()
        self._process = subprocess.Popen(
            [sys.executable, "-I", "-S", watchdog.__file__, *command.arguments],
            env=environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        assert self._process.stdout
        self._output = OutputCopier(self._process.stdout, output, environment)
        self.pid = self._process.pid

    def wait_until_ready(self, timeout: float) -> None:
        deadline = time.monotonic() + timeout
        while not (self._is_healthy() and self._owns_port()):
            if report := self.exit_report():
                raise LaunchError(f"while starting, it {report}")
            if time.monotonic() > deadline:
                raise LaunchError(
                    f"it was not ready in {timeout:g} s: raise start_timeout if it is only slow. {self.log_tail()}"
                )
            time.sleep(POLL_SECONDS)

    def exit_report(self) -> str | None:
        """Describes how the server exited, or returns None while it runs."""
        if (code := self._process.poll()) is None:
            return None
        self._output.drain()
        return f"exited with code {code}. {self.log_tail()}"

    def stop(self) -> None:
        assert self._process.stdin
        self._process.stdin.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(watchdog.GRACE_SECONDS + 1)
        # In case the server ended its own children, the watcher among them.
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)
        self._process.wait()
        self._output.drain()

    def log_tail(self) -> str:
        with self._log.open("rb") as log:
            log.seek(max(self._log_start, self._log.stat().st_size - LOG_TAIL_BYTES))
            lines = log.read().decode(errors="replace").splitlines()
        earlier, tail = lines[:-LOG_TAIL_LINES], lines[-LOG_TAIL_LINES:]
        # A server's last traceback often says only that a worker failed, whose own error came earlier.
        causes = [line for line in earlier if "Error: " in line][-1:]
        return "\n".join([f"The end of {self._log}:", *causes, *(["..."] if earlier else []), *tail])

    def _is_healthy(self) -> bool:
        connection = http.client.HTTPConnection(self._host, self.port, timeout=5)
        try:
            connection.request("GET", "/health")
            return connection.getresponse().status == 200
        except (OSError, http.client.HTTPException):
            return False
        finally:
            connection.close()

    def _owns_port(self) -> bool:
        """Whether this server is the one that listens on the port. Another may have taken it since it was chosen."""
        with contextlib.suppress(psutil.Error):
            leader = psutil.Process(self.pid)
            return any(
                connection.status == psutil.CONN_LISTEN and connection.laddr[1:] == (self.port,)
                for process in [leader, *leader.children(recursive=True)]
                for connection in process.net_connections("tcp")
            )
        return False


def free_port(port: int = 0, host: str = HOST) -> int:
    with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind((host, port))
        except (OSError, OverflowError) as error:
            raise LaunchError(f"cannot listen on port {port} ({error}): choose another") from None
        return int(probe.getsockname()[1])


def start_server(
    command_for_port: Callable[[int], Command],
    environment: Mapping[str, str],
    log: Path,
    timeout: float,
    port: int | None = None,
    host: str = HOST,
) -> ServerProcess:
    """Starts a server and waits until it is ready. Engines also pick ports themselves, so any port clash is retried."""
    tries_left = PORT_TRIES
    while True:
        chosen = free_port(port or 0, host)
        server = ServerProcess(command_for_port(chosen), environment, host, chosen, log)
        try:
            server.wait_until_ready(timeout)
        except BaseException as error:
            server.stop()
            tries_left -= 1
            if not (tries_left and "address already in use" in str(error).lower()):
                raise
        else:
            return server
