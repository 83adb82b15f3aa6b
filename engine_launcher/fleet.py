"""Launches engines, and stands for them while they run."""

import contextlib
import os
import secrets
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NoReturn

from engine_launcher.cluster import ray_cluster
from engine_launcher.kinds import KINDS
from engine_launcher.kinds.base import Replica
from engine_launcher.resolve import resolve
from engine_launcher.spec import EngineSpec
from engine_launcher.untie import local_folder, tied_names, write_untied
from engine_launcher.watchdog import GRACE_SECONDS
from rollout.errors import EngineError, LaunchError
from rollout.fleet import Endpoint
from rollout.model import read_model_config

WATCH_SECONDS = 1.0


class LaunchedFleet:
    """Running engines. `spec` says what they run as, with every default decided."""

    def __init__(
        self, spec: EngineSpec, actors: Sequence[Any], endpoints: Sequence[Endpoint], ties: dict[str, str]
    ) -> None:
        self.spec = spec
        self._actors = actors
        self._endpoints = endpoints
        self._ties = ties

    def endpoints(self) -> Sequence[Endpoint]:
        return self._endpoints

    @contextmanager
    def stage_weights(self, folder: Path) -> Iterator[Sequence[str]]:
        with _readable_weights(str(folder), self._ties) as path:
            yield [path] * len(self._endpoints)

    def watch(self) -> NoReturn:
        """Blocks while every engine runs, and raises when one ends."""
        import ray

        while True:
            for index, actor in enumerate(self._actors):
                try:
                    report = ray.get(actor.exit_report.remote())
                except ray.exceptions.RayError as error:
                    report = f"lost its actor: {error}"
                if report:
                    raise EngineError(f"engine {index} {report}")
            time.sleep(WATCH_SECONDS)


@contextmanager
def launch(
    spec: EngineSpec,
    *,
    log_dir: str | os.PathLike[str] | None = None,
    port: int | None = None,
    api_key: str | None = None,
) -> Iterator[LaunchedFleet]:
    """Runs the engines of `spec` inside the block. They end with it, or with this process, however it ends.

    Logs go to `log_dir`, or to a temporary folder. With `port`, replica i listens on `port + i`.
    """
    from engine_launcher import placement

    read_model_config(os.fspath(spec.model))
    with ExitStack() as stack:
        stack.enter_context(ray_cluster())
        cores = max(1, min(int(placement.total_resources().get("CPU", 1)), os.cpu_count() or 1))
        spec = resolve(spec, placement.total_resources().get("GPU", 0), cores)
        group = stack.enter_context(placement.reserve(spec))
        ties = tied_names(spec.model) if spec.untie_embeddings and KINDS[spec.kind].needs_untied_weights else {}
        weights = stack.enter_context(_readable_weights(spec.model, ties))
        logs = Path(log_dir or tempfile.mkdtemp(prefix="rollout-logs-")).resolve()
        logs.mkdir(parents=True, exist_ok=True)
        admin_key = (api_key or secrets.token_hex(16)) if KINDS[spec.kind].needs_admin_key else None
        replicas = [
            Replica(spec, index, weights, api_key, admin_key, dict(os.environ)) for index in range(spec.replicas)
        ]
        actors, urls = stack.enter_context(_running(replicas, group, logs, port))
        yield LaunchedFleet(spec, actors, [Endpoint(url, api_key, spec.dtype, admin_key) for url in urls], ties)


@contextmanager
def _readable_weights(model: str, ties: dict[str, str]) -> Iterator[str]:
    if not ties:
        yield model
        return
    with tempfile.TemporaryDirectory(prefix="rollout-untied-") as untied:
        write_untied(local_folder(model), Path(untied), ties)
        yield untied


@contextmanager
def _running(
    replicas: Sequence[Replica], group: Any, logs: Path, port: int | None
) -> Iterator[tuple[list[Any], list[str]]]:
    import ray
    from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

    from engine_launcher.actor import EngineActor

    actors, starts = [], []
    try:
        for replica in replicas:
            actor = ray.remote(
                num_cpus=replica.spec.cpus,
                num_gpus=replica.spec.gpus,
                scheduling_strategy=PlacementGroupSchedulingStrategy(group, replica.number),
            )(EngineActor).remote()
            actors.append(actor)
            log = logs / f"engine-{replica.number}.log"
            starts.append(actor.start.remote(replica, log, port and port + replica.number))
        yield actors, _urls_when_ready(starts)
    finally:
        # An actor that is still starting its engine is only killed, and the engine's watchdog does the rest.
        started, _ = ray.wait(starts, num_returns=len(starts), timeout=0) if starts else ([], [])
        stops = [actor.stop.remote() for actor, start in zip(actors, starts, strict=False) if start in started]
        with contextlib.suppress(ray.exceptions.RayError):
            ray.get(stops, timeout=2 * GRACE_SECONDS)
        for actor in actors:
            ray.kill(actor)


def _urls_when_ready(starts: list[Any]) -> list[str]:
    import ray

    pending = starts
    try:
        # One by one, so that the first failure does not wait for the slowest start.
        while pending:
            done, pending = ray.wait(pending)
            ray.get(done)
    except ray.exceptions.RayTaskError as error:
        raise LaunchError(str(error.cause)) from None
    except ray.exceptions.RayError as error:
        raise LaunchError(f"an engine's actor died while starting: {error}") from None
    return list(ray.get(starts))
