"""The commands under signals, in processes of their own."""

import contextlib
import os
import signal
import tempfile
from pathlib import Path

import pandas
import psutil
import pytest

from engine_launcher.processes.janitor import MARK
from tests.support.commands import metrics_of, rollout, start
from tests.support.servers import descendants, is_alive, wait_for

pytestmark = pytest.mark.faults

AGENT = """
import asyncio, os, sys, time
from rollout.runtime import user_tasks
from rollout_cli import stopping

if "FIRST" in os.environ:
    user_tasks.GRACE_SECONDS = user_tasks.CLEANUP_SECONDS = stopping.THREAD_SECONDS = 0.2
if os.environ.get("FIRST") == "blocks":
    stopping.BLOCKED_SECONDS = 0.2
finished = []

async def agent(session, task):
    if task["id"] < 20 or "FIRST" not in os.environ:
        finished.append(1)
        asyncio.get_running_loop().call_soon(sys.exit, 0)
        return float("FIRST" in os.environ)
    while len(finished) < 20:
        await asyncio.sleep(0.01)
    for _ in range(10):
        await asyncio.sleep(0)
    print("busy", flush=True)
    while True:
        try:
            if os.environ["FIRST"] == "blocks":
                time.sleep(1000)
            await asyncio.to_thread(time.sleep, 1000)
        except BaseException:
            continue
"""


@pytest.mark.parametrize("behaviour", ["catches", "blocks"])
def test_a_stopped_generate_keeps_what_had_finished_whatever_the_agents_do(
    tiny_model, embedded_url, tmp_path, behaviour
):
    (tmp_path / f"{behaviour}.py").write_text(AGENT)
    (tmp_path / "tasks.jsonl").write_text("".join(f'{{"prompt": "one", "id": {n}}}\n' for n in range(30)))
    command = ["generate", "--model", tiny_model, "--url", embedded_url, "--tasks", tmp_path / "tasks.jsonl"]
    command += ["--out", tmp_path / "out", "--agent", f"{tmp_path}/{behaviour}.py:agent"]
    with start(*command, FIRST=behaviour) as first:
        assert "busy\n" in first.stdout
        first.terminate()
        errors = first.communicate(timeout=60)[1]
    assert first.returncode == 130 and "Traceback" not in errors and "without waiting" in errors
    assert "20 finished tasks" in rollout(*command).stdout
    frame = pandas.read_parquet(tmp_path / "out/trajectories").sort_values("task_id")
    assert frame["reward"].tolist() == [1] * 20 + [0] * 10


@pytest.fixture
def temporary():
    # Not under pytest's folder, whose path is too long for Ray's sockets.
    with tempfile.TemporaryDirectory(prefix="t", ignore_cleanup_errors=True) as folder:
        yield Path(folder)


def with_tmpdir(folder):
    """The live processes that a test started with this TMPDIR. Some are no longer its descendants."""
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.environ().get("TMPDIR") == str(folder):
                found.append(process)
    return found


def janitors_folders(processes):
    return [Path(line[3]) for process in processes if (line := process.cmdline())[2:] and "janitor" in line[2]]


def test_sigterm_to_every_process_of_a_job_saves_the_last_step_and_leaves_nothing(tiny_model, tmp_path, temporary):
    command = ["train", "quickstart", "--out", tmp_path, f"model={tiny_model}", "engine.max_model_len=128"]
    with start(*command, "stream.max_staleness=1", "steps=1000", TMPDIR=str(temporary)) as job:
        assert any(line.startswith("step   2") for line in job.stdout)
        family = {psutil.Process(job.pid), *descendants(job.pid), *with_tmpdir(temporary)}
        folders = janitors_folders(filter(is_alive, family))
        for process in family:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.terminate()
        os.killpg(job.pid, signal.SIGTERM)
        output, errors = job.communicate()
    assert job.returncode == 130 and "To resume" in output and "Traceback" not in errors
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == [
        f"step-{metrics_of(tmp_path)[-1]['step']:06d}"
    ]
    wait_for(lambda: not any(map(is_alive, family)) and not with_tmpdir(temporary), 30)
    left = {own: sorted(own.rglob("*")) for own in [*folders, *temporary.glob("rollout-*")] if own.exists()}
    assert len(folders) >= 3 and not left, f"{left}\n{errors}"


def test_sigkill_while_ray_starts_leaves_nothing(tiny_model, tmp_path, temporary):
    def has_started_agents():
        with contextlib.suppress(psutil.Error):
            marked = [process for process in descendants(driver.pid) if MARK in process.environ()]
            return any(process.name() == "raylet" and process.children() for process in marked)

    with start("serve", "--model", tiny_model, "--log-dir", tmp_path, TMPDIR=str(temporary)) as driver:
        wait_for(has_started_agents)
        family = descendants(driver.pid)
        driver.kill()
    wait_for(lambda: not any(map(is_alive, family)) and not with_tmpdir(temporary), 30)
    assert not list(temporary.glob("rollout-*"))
