"""Real engines as plain processes, for tests that are not about Ray."""

import os
import time
from contextlib import contextmanager, suppress
from functools import partial

import psutil

from engine_launcher import EngineSpec
from engine_launcher.kinds import command_for
from engine_launcher.kinds.base import ReplicaConfig
from engine_launcher.processes.server import start_server
from engine_launcher.resolve import resolve
from rollout.model import read_model_config


@contextmanager
def engine_process(model, log, api_key=None, **settings):
    spec = resolve(EngineSpec(model=model, **{"kind": "embedded", "threads": 1, **settings}), 0, 1)
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
    replica = ReplicaConfig(spec, 0, model, api_key, None, environment, model_config=read_model_config(model))
    server = start_server(partial(command_for, replica), environment, log, 600)
    try:
        yield f"http://127.0.0.1:{server.port}"
    finally:
        server.stop()


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.05)
    return result


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def descendants(pid=None):
    return psutil.Process(pid).children(recursive=True)


def listening_on(port):
    for process in descendants():
        with suppress(psutil.Error):
            if any(end.laddr.port == port and end.status == psutil.CONN_LISTEN for end in process.net_connections()):
                return process
    raise AssertionError(f"none of our processes listens on port {port}")


def engine_settings(kind):
    """`kind` may also be "vllm_paced": the official vLLM, with a worker that needs no GPU."""
    python = None if kind == "embedded" else os.environ[f"ROLLOUT_{kind.upper()}_PYTHON"]
    return {"kind": kind.removesuffix("_paced"), "python": python}
