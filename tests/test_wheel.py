import os
import subprocess
import sys

import pytest

from tests.support.examples import ROOT


@pytest.mark.faults
def test_an_installed_copy_has_its_files_and_trains_from_an_empty_folder(tiny_model, tmp_path):
    site, empty = tmp_path / "site", tmp_path / "empty"
    empty.mkdir()
    subprocess.run([sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", site, ROOT], check=True)
    assert len(list(site.glob("*/py.typed"))) == 4 and list(site.glob("rollout-*.dist-info/licenses/LICENSE"))
    assert len(list(site.glob("engine_launcher/*_plugin/*.dist-info/entry_points.txt"))) == 2

    def rollout(*arguments):
        environment = os.environ | {"PYTHONPATH": str(site)}
        subprocess.run([site / "bin" / "rollout", *arguments], cwd=empty, env=environment, check=True)

    rollout("train", "quickstart", f"model={tiny_model}", "engine.max_model_len=128", "steps=1", "--out", "run")
    assert str(site) in (empty / "run" / "config.toml").read_text()
    rollout("view", "run", "--html", "run.html")
