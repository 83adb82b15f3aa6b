import json
import tomllib
from pathlib import Path

import numpy as np
import pandas
import pyarrow.parquet as pq
import pytest

from rollout import RolloutError
from rollout.episodes.summary import Summary
from rollout.runs import identity
from rollout.runs.folder import RunFolder
from rollout.runs.parquet import read_trajectories
from tests.support.trajectories import episode, row

GROUP = [
    episode(row([1, 2], [3, 4], logprobs=[-0.5, 0.0], version=6), row([1], [5]), task={"prompt": "é\ud800"}),
    episode(sample=1, error="Traceback: boom"),
]


def test_trajectories_have_one_record_per_row_and_nulls_where_nothing_was_sampled(tmp_path):
    run = RunFolder(tmp_path, {}, {})
    run.write_part(3, "train", 3, [GROUP])
    run.write_part(4, "train", 4, [GROUP[1:]])
    first, second, failed, _ = pq.read_table(tmp_path / "trajectories").to_pylist()
    assert (first["token_ids"], first["loss_mask"]) == ([1, 2, 3, 4], [0, 0, 1, 1])
    assert (first["logprobs"], first["versions"]) == ([None, None, -0.5, 0.0], [-1, -1, 6, 6])
    assert (first["step"], first["reward"], json.loads(first["task"])) == (3, 1.0, {"prompt": "é\ud800"})
    assert (second["row"], second["token_ids"]) == (1, [1, 5])
    assert (failed["status"], failed["reward"], failed["token_ids"]) == ("failed", None, [])
    assert pandas.read_parquet(tmp_path / "trajectories")["step"].tolist() == [3, 3, 3, 4]


def test_a_part_reads_back_as_it_was_written(tmp_path):
    run = RunFolder(tmp_path, {}, {})
    run.write_part(3, "train", 3, [GROUP])
    ((good, failed),) = read_trajectories(run.parts()[0])
    assert (good.task, good.reward, failed.error, failed.rows) == (GROUP[0].task, 1.0, "Traceback: boom", ())
    for read, written in zip(good.rows, GROUP[0].rows, strict=True):
        assert (read.token_ids.tolist(), read.version_spans) == (written.token_ids.tolist(), written.version_spans)
        np.testing.assert_array_equal(read.logprobs, written.logprobs, strict=True)


def test_config_and_metrics_are_standard_toml_and_json(tmp_path):
    RunFolder(tmp_path, {"engine": {"gpus": None, "replicas": 2}}, {}).add_metrics({"step": 0, "loss": float("nan")})
    assert tomllib.loads((tmp_path / "config.toml").read_text()) == {"format": 2, "engine": {"replicas": 2}}
    assert (tmp_path / "metrics.jsonl").read_text() == '{"step": 0, "loss": null}\n'


def test_a_folder_with_results_opens_only_for_the_same_run(tmp_path):
    RunFolder(tmp_path, {}, {"seed": 0})
    RunFolder(tmp_path, {"steps": 1}, {"seed": 1, "stop": ("a",)}).add_metrics({"step": 0})
    with pytest.raises(RolloutError, match="seed was 1 and is now 2"):
        RunFolder(tmp_path, {"steps": 2}, {"seed": 2, "stop": ("a",)})
    assert "steps = 1" in (tmp_path / "config.toml").read_text()
    assert RunFolder(tmp_path, {"steps": 2}, {"seed": 1, "stop": ("a",)}).read_metrics() == [{"step": 0}]


@pytest.mark.parametrize("name", ["switch", "--switch"])
def test_a_run_from_before_a_setting_existed_resumes_only_with_its_default(tmp_path, monkeypatch, caplog, name):
    monkeypatch.setitem(identity.ADDED_LATER, "switch", False)
    monkeypatch.setitem(identity.GENERATE_FLAGS, "switch", "--switch")
    RunFolder(tmp_path, {}, {"seed": 0}).add_metrics({"step": 0})
    assert RunFolder(tmp_path, {}, {"seed": 0, name: False}).is_resumed and not caplog.text
    with pytest.raises(RolloutError, match=f"{name} was False and is now True"):
        RunFolder(tmp_path, {}, {"seed": 0, name: True})


def test_a_path_in_a_ray_jobs_copy_is_the_same_in_the_next_job(tmp_path):
    for job in ("a", "b"):
        settings = {"model": f"/tmp/ray/{job}/runtime_resources/working_dir_files/_ray_pkg_{job}/model"}
        RunFolder(tmp_path, {}, settings).add_metrics({"step": 0})
    assert json.loads((tmp_path / "identity.json").read_text())["settings"] == {"model": "./model"}


def test_two_runs_cannot_share_a_folder(tmp_path):
    with RunFolder(tmp_path, {}, {}), pytest.raises(RolloutError, match="another run"):
        RunFolder(tmp_path, {}, {})


@pytest.mark.parametrize("name", ["config.toml", "metrics.jsonl"])
def test_a_users_own_file_is_not_replaced(tmp_path, name):
    (tmp_path / name).write_text("steps = 3\n")
    with pytest.raises(RolloutError, match=f"already holds {name}"):
        RunFolder(tmp_path, {}, {})


def test_a_folder_that_would_end_with_its_ray_job_is_refused(tmp_path):
    with pytest.raises(RolloutError, match="absolute path"):
        RunFolder(tmp_path / "runtime_resources/working_dir_files/_ray_pkg_1/runs", {}, {})


def test_old_checkpoints_go_only_once_a_new_one_is_whole_and_a_full_disk_says_so(tmp_path):
    run = RunFolder(tmp_path, {}, {})
    for step in (1, 2, 3):
        with run.new_checkpoint(step, keep=2) as folder:
            folder.mkdir()
    with pytest.raises(RolloutError, match="the disk is full"), run.new_checkpoint(4, keep=2) as folder:
        folder.mkdir()
        Path("/dev/full").write_text("weights")
    assert sorted(path.name for path in (tmp_path / "checkpoints").iterdir()) == ["step-000002", "step-000003"]


def test_rewinding_sets_later_steps_aside_and_drops_what_a_crash_left_half_written(tmp_path):
    with RunFolder(tmp_path, {}, {}) as run:
        for step in range(3):
            run.add_metrics({"step": step})
            run.write_part(step, "train", step, [GROUP])
    with (tmp_path / "metrics.jsonl").open("a") as metrics:
        metrics.write('{"step": 3, "rew')
    for leftover in ("checkpoints/.step-000003.partial", ".weights-1"):
        (tmp_path / leftover).mkdir(parents=True)
    assert RunFolder(tmp_path, {}, {}).rewind(1) == [{"step": 0}, {"step": 1}]
    assert (tmp_path / "metrics.jsonl").read_text() == '{"step": 0}\n{"step": 1}\n'
    assert set(pandas.read_parquet(tmp_path / "trajectories")["step"]) == {0, 1}
    assert sorted(path.name for path in tmp_path.glob("rewound/*/*")) == ["000002-train.parquet", "metrics.jsonl"]
    assert not list(tmp_path.rglob(".*"))


def test_failures_count_towards_no_mean():
    metrics = Summary([GROUP]).metrics()
    assert (metrics["reward"], metrics["length"], metrics["episodes"], metrics["failed"]) == (1.0, 3, 2, 1)
