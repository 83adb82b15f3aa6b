"""`launch()`, and the `Fleet` of running engines that it returns."""

import os
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from engine_launcher.cluster.connection import ray_cluster
from engine_launcher.kinds import KINDS
from engine_launcher.processes.scratch import scratch_folder
from engine_launcher.resolve import check_environment, resolve
from engine_launcher.spec import EngineSpec
from engine_launcher.weights.untie import tied_names
from rollout.errors import EngineError
from rollout.fleet import Endpoint
from rollout.model import read_model_config
from rollout.runs.atomic import require_lasting
from rollout.transformers_models import require_trust

# These import Ray, which takes a second that checking a config should not.
if TYPE_CHECKING:
    from engine_launcher.cluster.placement import PathOn
    from engine_launcher.cluster.supervisor import Supervisor
    from engine_launcher.weights.staging import Staging

WATCH_SECONDS = 1.0
SHARED_MEMORY = Path("/dev/shm")


class LaunchedFleet:
    """The engines that `launch()` started. `spec` has every default resolved."""

    can_restart = True

    def __init__(
        self, spec: EngineSpec, supervisors: Sequence["Supervisor"], staging: "Staging", starting_weights: "PathOn"
    ) -> None:
        self.spec = spec
        self._supervisors = supervisors
        self._staging = staging
        self._starting_weights = starting_weights
        self._ties = staging.ties

    def endpoints(self) -> Sequence[Endpoint]:
        return [supervisor.endpoint for supervisor in self._supervisors]

    @property
    def gpu_ids(self) -> list[str]:
        """The engines' GPUs on this node, for a colocated trainer."""
        from engine_launcher.cluster.placement import this_node

        return [gpu for supervisor in self._supervisors if supervisor.node == this_node() for gpu in supervisor.gpu_ids]

    def _place_of(self, index: int) -> tuple[str, list[str]]:
        return self._supervisors[index].node, self._supervisors[index].gpu_ids

    def room_for_weights(self, size: int) -> Path | None:
        return self._staging.shared_memory_for(size)

    @contextmanager
    def stage_weights(self, folder: Path) -> Iterator[Callable[[int], str]]:
        with self._staging.update(Path(folder)) as path_on:
            yield lambda index: path_on(self._supervisors[index].node)

    def restart(self, index: int) -> Endpoint:
        self._supervisors[index].start(self._starting_weights)
        return self._supervisors[index].endpoint

    def watch(self) -> NoReturn:
        """Blocks while every engine runs, and raises when one ends."""
        while True:
            for index, supervisor in enumerate(self._supervisors):
                if report := supervisor.exit_report():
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

    Logs go to `log_dir`, or to a temporary folder. With `port`, replica i listens on `port + i`. Engines on
    other nodes get a generated key, unless `api_key` is given.
    """
    from engine_launcher.cluster import placement
    from engine_launcher.cluster.supervisor import Supervisor
    from engine_launcher.weights.shipping import Shipper
    from engine_launcher.weights.staging import Staging

    config = read_model_config(os.fspath(spec.model))
    require_trust(spec.model, config, spec.trust_remote_code)
    check_environment(spec)
    logs = Path(log_dir or tempfile.mkdtemp(prefix="rollout-logs-")).resolve()
    require_lasting(logs)
    with ExitStack() as stack:
        stack.enter_context(ray_cluster())
        cpus = max(resources.get("CPU", 1) for resources in placement.node_resources().values())
        spec = resolve(spec, placement.total_gpus(), max(1, min(int(cpus), os.cpu_count() or 1)))
        group = stack.enter_context(placement.reserve(spec))
        ties = tied_names(spec.model, spec.trust_remote_code) if _unties(spec, config.get("model_type")) else {}
        disk = stack.enter_context(scratch_folder())
        memory = stack.enter_context(scratch_folder(SHARED_MEMORY)) if os.access(SHARED_MEMORY, os.W_OK) else None
        staging = Staging(disk, memory, stack.enter_context(closing(Shipper())), ties)
        weights = stack.enter_context(staging.starting_weights(spec.model))
        logs.mkdir(parents=True, exist_ok=True)
        supervisors = [
            Supervisor(spec, config, number, group, logs / f"engine-{number}.log", port and port + number, api_key)
            for number in range(spec.replicas)
        ]
        # Closed after the supervisors, whose closing ends any start that is under way.
        starts = stack.enter_context(ThreadPoolExecutor(spec.replicas))
        stack.callback(_close_all, supervisors)
        # As they come, so that the first failure does not wait for the slowest start.
        for start in as_completed([starts.submit(supervisor.start, weights) for supervisor in supervisors]):
            start.result()
        yield LaunchedFleet(spec, supervisors, staging, weights)


def _unties(spec: EngineSpec, model_type: str | None) -> bool:
    kind = KINDS[spec.kind]
    is_needed = kind.needs_untied_weights_on_cpu and not spec.gpus
    return spec.untie_embeddings and is_needed and model_type not in kind.always_tied


def _close_all(supervisors: Sequence["Supervisor"]) -> None:
    with ThreadPoolExecutor(len(supervisors)) as pool:
        for _ in pool.map(lambda supervisor: supervisor.close(), supervisors):
            pass
