"""Real engines as plain processes, for tests that are not about Ray."""

import os
import time
from contextlib import contextmanager
from functools import partial

import psutil

from engine_launcher import EngineSpec
from engine_launcher.kinds import Replica, command_for, resolve
from engine_launcher.process import start_server


@contextmanager
def engine_process(model, log, api_key=None, **settings):
    spec = resolve(EngineSpec(model=model, **{"kind": "embedded", "threads": 1, **settings}), 0, 1)
    environment = {**os.environ, **({} if spec.dtype == "bfloat16" else {"CUDA_VISIBLE_DEVICES": ""})}
    server = start_server(partial(command_for, Replica(spec, 0, model, api_key)), environment, log, 600)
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


def vllm_settings():
    return {"kind": "vllm", "python": os.environ["ROLLOUT_VLLM_PYTHON"]}
