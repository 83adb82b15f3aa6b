"""Joins the Ray cluster that this process is in, or starts a private one on loopback."""

import logging
import os
import secrets
import signal
import site
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

from engine_launcher.processes.scratch import ending_with, scratch_folder
from rollout.runtime.signals import children_ignoring_sigterm, interrupt_once

_open_blocks = 0
_shutdown = ExitStack()


@contextmanager
def ray_cluster(*, cpus: int | None = None, gpus: int | None = None) -> Iterator[None]:
    """Keeps Ray connected inside the block. `launch` uses it; call it yourself to start a trainer first.

    `cpus` and `gpus` replace the detected resources of a cluster that it starts. A connection that was
    already open stays open.
    """
    import ray

    global _open_blocks
    _open_blocks += 1
    try:
        if not ray.is_initialized():
            previous_handler = signal.getsignal(signal.SIGTERM)
            _shutdown.enter_context(_joined_cluster() if _cluster_is_running() else _local_cluster(cpus, gpus))
            # Ray's handler raises SystemExit, which would look like a failure of whichever episode was running.
            if previous_handler is not None and threading.current_thread() is threading.main_thread():
                is_default = previous_handler == signal.SIG_DFL
                signal.signal(signal.SIGTERM, interrupt_once if is_default else previous_handler)
        yield
    finally:
        _open_blocks -= 1
        if not _open_blocks:
            _shutdown.close()


def _cluster_is_running() -> bool:
    from ray._private import services

    if address := os.environ.get("RAY_ADDRESS"):
        return address != "local"
    # `ray start` leaves its address in a file, which outlives a cluster that was killed.
    started = services.find_bootstrap_address(None)
    return started is not None and started in services.find_gcs_addresses()


@contextmanager
def _joined_cluster() -> Iterator[None]:
    import ray

    ray.init(address="auto", logging_level=logging.WARNING)
    try:
        yield
    finally:
        ray.shutdown()


@contextmanager
def _local_cluster(cpus: int | None, gpus: int | None) -> Iterator[None]:
    import ray
    from ray._private import ray_constants
    from ray._raylet import AuthenticationTokenLoader

    with ExitStack() as stack:
        # Before Ray starts, so that its janitor also ends a Ray that is half started.
        home = stack.enter_context(scratch_folder(label="ray-"))
        # Without this file in its home, Ray asks cloud metadata addresses, even with usage statistics off.
        (home / "ray_bootstrap_config.yaml").write_text("{}\n")
        (home / "token").write_text(secrets.token_hex(32))
        settings = {
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_AUTH_TOKEN_PATH": str(home / "token"),
        }
        # Ray reads its token, and whether to keep to loopback, only once in a process.
        AuthenticationTokenLoader.instance().reset_cache()
        stack.callback(AuthenticationTokenLoader.instance().reset_cache)
        stack.callback(setattr, ray_constants, "ENABLE_RAY_CLUSTER", ray_constants.ENABLE_RAY_CLUSTER)
        ray_constants.ENABLE_RAY_CLUSTER = False
        stack.enter_context(_environment(settings))
        stack.callback(ray.shutdown)
        # Only Ray's own processes get the temporary home. Actors keep the user's, with its model cache.
        worker_environment = {"env_vars": {"HOME": str(Path.home())}}
        ray_environment = {"HOME": str(home), "PYTHONUSERBASE": site.getuserbase(), **ending_with(home)}
        # When a whole job is stopped, the trainer must live on until it has saved its checkpoint.
        with _environment(ray_environment), children_ignoring_sigterm():
            ray.init(
                address="local",
                num_cpus=cpus,
                num_gpus=gpus,
                include_dashboard=False,
                runtime_env=worker_environment,
                logging_level=logging.WARNING,
            )
        # Shutting down would send each a SIGTERM, and wait a second in vain.
        for started in ray._private.worker._global_node.all_processes.values():
            for info in started:
                info.process.terminate = info.process.kill
        yield


@contextmanager
def _environment(variables: Mapping[str, str]) -> Iterator[None]:
    earlier = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in earlier.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
