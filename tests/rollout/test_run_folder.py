import json
import tomllib

import pandas
import pyarrow.parquet as pq
import pytest

from rollout import RolloutError
from rollout.run_folder import RunFolder
from rollout.summary import Summary
from tests.support.trajectories import episode, row

GROUP = [
    episode(row([1, 2], [3, 4], logprobs=[-0.5, 0.0], version=6), row([1], [5]), task={"prompt": "é\ud800"}),
    episode(sample=1, error="Traceback: boom"),
]


def test_trajectories_have_one_record_per_row_and_nulls_where_nothing_was_sampled(tmp_path):
    run = RunFolder(tmp_path, {})
    run.add_trajectories([GROUP], 3, "train")
    run.add_trajectories([GROUP[1:]], 4, "train")
    first, second, failed, _ = pq.read_table(tmp_path / "trajectories").to_pylist()
    assert (first["token_ids"], first["loss_mask"]) == ([1, 2, 3, 4], [0, 0, 1, 1])
    assert (first["logprobs"], first["versions"]) == ([None, None, -0.5, 0.0], [-1, -1, 6, 6])
    assert (first["step"], first["reward"], json.loads(first["task"])) == (3, 1.0, {"prompt": "é\ud800"})
    assert (second["row"], second["token_ids"]) == (1, [1, 5])
    assert (failed["status"], failed["reward"], failed["token_ids"]) == ("failed", None, [])
    assert pandas.read_parquet(tmp_path / "trajectories")["step"].tolist() == [3, 3, 3, 4]


def test_config_and_metrics_are_standard_toml_and_json(tmp_path):
    RunFolder(tmp_path, {"engine": {"gpus": None, "replicas": 2}}).add_metrics({"step": 0, "loss": float("nan")})
    assert tomllib.loads((tmp_path / "config.toml").read_text()) == {"format": 1, "engine": {"replicas": 2}}
    assert (tmp_path / "metrics.jsonl").read_text() == '{"step": 0, "loss": null}\n'


def test_only_a_run_without_results_may_be_replaced(tmp_path):
    RunFolder(tmp_path, {"seed": 0})
    RunFolder(tmp_path, {"seed": 1}).add_metrics({"step": 0})
    with pytest.raises(RolloutError, match=r"already holds metrics\.jsonl"):
        RunFolder(tmp_path, {"seed": 2})
    assert "seed = 1" in (tmp_path / "config.toml").read_text()


def test_two_runs_cannot_share_a_folder(tmp_path):
    with RunFolder(tmp_path, {}), pytest.raises(RolloutError, match="another run"):
        RunFolder(tmp_path, {})


def test_a_users_own_config_is_not_replaced(tmp_path):
    (tmp_path / "config.toml").write_text("steps = 3\n")
    with pytest.raises(RolloutError, match=r"already holds config\.toml"):
        RunFolder(tmp_path, {})


def test_a_checkpoint_replaces_the_last_only_once_it_is_whole(tmp_path):
    run = RunFolder(tmp_path, {})
    for step in (1, 2):
        with run.new_checkpoint(step) as folder:
            folder.mkdir()
    with pytest.raises(OSError), run.new_checkpoint(3) as folder:
        folder.mkdir()
        raise OSError
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["step-000002"]


def test_failures_count_towards_no_mean():
    metrics = Summary([GROUP]).metrics()
    assert (metrics["reward"], metrics["length"], metrics["episodes"], metrics["failed"]) == (1.0, 3, 2, 1)
