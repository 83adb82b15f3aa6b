"""The Ray actor that owns one engine replica."""

import os
from functools import partial
from pathlib import Path

import ray

from engine_launcher.kinds import command_for
from engine_launcher.kinds.base import HOST, Replica
from engine_launcher.process import ServerProcess, start_server
from rollout.errors import LaunchError


class EngineActor:
    def __init__(self) -> None:
        self._server: ServerProcess | None = None

    def start(self, replica: Replica, log: Path, port: int | None) -> str:
        """Starts the engine and returns its URL once it is ready."""
        spec = replica.spec
        devices = ray.get_runtime_context().get_accelerator_ids().get("GPU", [])
        environment = {
            **replica.environment,
            # Opaque names: they may have gaps, or be UUIDs.
            "CUDA_VISIBLE_DEVICES": ",".join(devices),
            # Engines call tools of their own environment, such as ninja.
            "PATH": os.pathsep.join([str(Path(spec.python or "").parent), replica.environment.get("PATH", "")]),
        }
        try:
            self._server = start_server(partial(command_for, replica), environment, log, spec.start_timeout, port)
        except LaunchError as error:
            raise LaunchError(f"engine {replica.number} ({spec.kind}): {error}") from None
        return f"http://{HOST}:{self._server.port}"

    def exit_report(self) -> str | None:
        return self._server.exit_report() if self._server else None

    def stop(self) -> None:
        if self._server:
            self._server.stop()
