"""With the real TensorBoard and Weights & Biases, offline."""

import json

import pytest

from rollout_cli.config.schema import LogSection
from rollout_cli.loggers import open_loggers


def log_a_run_that_crashes_after_step_two(section, folder):
    for done, steps in ((0, {0: None, 1: 0.25, 2: 0.5}), (1, {2: 0.75, 3: 1.0})):
        with open_loggers(section, folder, {"seed": 7}, done) as log:
            for step, reward in steps.items():
                log({"step": step, "reward": reward, "seconds/train": 2})


def test_tensorboard_shows_only_the_steps_that_the_run_kept(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    log_a_run_that_crashes_after_step_two(LogSection(tensorboard=True), tmp_path)
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert [(event.step, event.value) for event in events.Scalars("reward")] == [(1, 0.25), (2, 0.75), (3, 1)]


@pytest.mark.faults
def test_weights_and_biases_gets_every_step_under_one_id(tmp_path, monkeypatch):
    import wandb
    from wandb.proto.wandb_internal_pb2 import Record

    for name, value in {"MODE": "offline", "ERROR_REPORTING": "false"}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    for name in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "home"))
    log_a_run_that_crashes_after_step_two(LogSection(wandb_project="mine"), tmp_path)
    wandb.teardown()
    records = [
        Record.FromString(data) for file in sorted(tmp_path.glob("wandb/offline-*/*.wandb")) for data in read(file)
    ]
    assert len({(own.run.project, own.run.run_id) for own in records if own.HasField("run")}) == 1
    rows = [
        {item.key or item.nested_key[0]: json.loads(item.value_json) for item in own.history.item} for own in records
    ]
    logged = [(row["step"], row["reward"]) for row in rows if "reward" in row]
    assert logged == [(1, 0.25), (2, 0.5), (2, 0.75), (3, 1)]


def read(file):
    """The records of a short log in LevelDB's format, each after a header of 7 bytes, as the file is too."""
    data, start = file.read_bytes(), 7
    while start < len(data):
        end = start + 7 + int.from_bytes(data[start + 4 : start + 6], "little")
        yield data[start + 7 : end]
        start = end
