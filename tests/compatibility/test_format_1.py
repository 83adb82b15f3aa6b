"""`format-1` was written by the first release, and is never written again: users have folders like it.

It is `rollout train config.toml --out run`, on a tiny random model. Only its own path was replaced, by `/FOLDER`.
"""

import json
import shutil
from pathlib import Path

import pandas
import pytest

from engine_launcher.conformance.models import Reference
from rollout import read_run
from tests.rollout_cli.test_commands import metrics_of, rollout
from trainer_bridge import collate


@pytest.fixture
def folder(tmp_path):
    copy = shutil.copytree(Path(__file__).with_name("format-1"), tmp_path / "copy")
    for file in (copy / "run" / "config.toml", copy / "run" / "identity.json"):
        file.write_text(file.read_text().replace("/FOLDER", str(copy)))
    return copy


def test_it_opens_whole(folder):
    groups = list(read_run(folder / "run", steps=[1]))
    assert [len(group) for group in groups] == [2, 2] and len(collate(groups)) == 4
    assert len(pandas.read_parquet(folder / "run" / "trajectories")) == 10
    assert groups[0][0].messages[0] == {"role": "user", "content": "What is 2 + 1?"}
    for split, step, weights in (("train", 1, "model"), ("eval", 2, "run/checkpoints/step-000002")):
        (row,) = next(read_run(folder / "run", split=split, steps=[step]))[0].rows
        expected = Reference(folder / weights)(row.token_ids)[row.loss_mask[1:]]
        assert row.logprobs[row.loss_mask] == pytest.approx(expected, abs=1e-4)
    assert rollout("view", folder / "run", "--html", folder / "run.html").returncode == 0
    assert "What is 1 + 1?" in (folder / "run.html").read_text()


@pytest.mark.faults
def test_it_goes_on_from_its_own_config(folder):
    before = metrics_of(folder / "run")
    result = rollout("train", folder / "run" / "config.toml", "--out", folder / "run", "steps=3")
    assert result.returncode == 0, result.stderr
    *kept, new = metrics_of(folder / "run")
    assert kept == before and new["step"] == 3 and new["logprob_gap"] < 1e-3
    assert json.loads((folder / "run/checkpoints/step-000003/progress.json").read_text())["position"]["delivered"] == 6
    assert len(pandas.read_parquet(folder / "run" / "trajectories")) == 15
