"""The driver's handle on one engine replica: starts and restarts it, on whichever node Ray assigns."""

import contextlib
import os
import sys
import threading
import time
from pathlib import Path
from typing import Any

import msgspec
import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from engine_launcher.cluster.actor import EngineActor
from engine_launcher.cluster.placement import PathOn, this_node
from engine_launcher.kinds import KINDS
from engine_launcher.kinds.base import HOST, ReplicaConfig
from engine_launcher.processes.watchdog import GRACE_SECONDS
from engine_launcher.spec import EngineSpec
from rollout.errors import LaunchError
from rollout.fleet import Endpoint
from rollout.redaction.keys import new_key

LOG_POLL_SECONDS = 1.0
CALL_SECONDS = 2 * GRACE_SECONDS


class Supervisor:
    endpoint: Endpoint
    node: str
    gpu_ids: list[str]

    def __init__(
        self,
        spec: EngineSpec,
        model_config: dict[str, Any],
        number: int,
        group: Any,
        log: Path,
        port: int | None,
        api_key: str | None,
    ) -> None:
        self._spec = spec
        self._model_config = model_config
        self._number = number
        self._group = group
        self._log = log
        self._port = port
        self._api_key = api_key
        self._environment = dict(os.environ)
        self._actor: Any = None
        self._closed = False
        self._replacing = threading.Lock()
        self._copying = threading.Lock()

    def start(self, weights_on: PathOn) -> None:
        """Ends the running engine, if there is one, and blocks until a new one is ready."""
        with self._replacing:
            if self._closed:
                raise LaunchError("the engines have been shut down")
            self._stop()
            actor = self._actor = ray.remote(
                num_cpus=self._spec.cpus,
                num_gpus=self._spec.gpus,
                # So that its log can be read while the engine starts.
                max_concurrency=3,
                scheduling_strategy=PlacementGroupSchedulingStrategy(self._group, self._number),
            )(EngineActor).remote()
        try:
            self.node, address, self.gpu_ids = ray.get(actor.location.remote(), timeout=self._spec.start_timeout)
            is_local = self.node == this_node()
            replica = self._replica_config(weights_on(self.node), is_local, address)
            if not is_local:
                threading.Thread(target=self._follow_log, args=[actor], daemon=True).start()
            port = ray.get(actor.start.remote(replica, self._log if is_local else None, self._port))
        except ray.exceptions.RayTaskError as error:
            raise LaunchError(str(error.cause)) from None
        except ray.exceptions.GetTimeoutError:
            raise LaunchError(f"Ray found no node for engine {self._number} within start_timeout") from None
        except ray.exceptions.RayError as error:
            raise LaunchError(f"the actor of engine {self._number} died while starting: {error}") from None
        host = f"[{replica.host}]" if ":" in replica.host else replica.host
        self.endpoint = Endpoint(
            f"http://{host}:{port}", replica.api_key, self._spec.dtype, replica.admin_key, self._spec.model
        )

    def exit_report(self) -> str | None:
        """Describes how the engine exited, or returns None while it runs."""
        try:
            report: str | None = ray.get(self._actor.exit_report.remote())
        except ray.exceptions.RayError as error:
            return f"lost its actor: {error}"
        return report

    def close(self) -> None:
        with self._replacing:
            self._closed = True
            self._stop()

    def _replica_config(self, weights: str, is_local: bool, address: str) -> ReplicaConfig:
        spec, key = self._spec, self._api_key
        host = HOST if is_local or address == ray.util.get_node_ip_address() else address
        if not is_local:
            key = key or new_key()
            if spec.python == sys.executable:
                spec = msgspec.structs.replace(spec, python=None)
        admin_key = (key or new_key()) if KINDS[spec.kind].needs_admin_key else None
        environment = self._environment if is_local else {}
        return ReplicaConfig(spec, self._number, weights, key, admin_key, environment, host, self._model_config)

    def _stop(self) -> None:
        actor, self._actor = self._actor, None
        if actor is not None:
            # An engine that is still starting is left to its watchdog.
            with contextlib.suppress(ray.exceptions.RayError, OSError):
                ray.get(actor.stop.remote(), timeout=CALL_SECONDS)
                self._copy_log(actor)
            ray.kill(actor)

    def _follow_log(self, actor: Any) -> None:
        while self._actor is actor:
            with contextlib.suppress(ray.exceptions.RayError, OSError):
                self._copy_log(actor)
            time.sleep(LOG_POLL_SECONDS)

    def _copy_log(self, actor: Any) -> None:
        with self._copying:
            while new := ray.get(actor.read_log.remote(), timeout=CALL_SECONDS):
                with self._log.open("ab") as log:
                    log.write(new)
