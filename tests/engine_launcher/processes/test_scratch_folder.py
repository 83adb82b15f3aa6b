import pytest

from engine_launcher.processes import janitor
from engine_launcher.processes.scratch import scratch_folder
from rollout.errors import LaunchError


def test_no_folder_is_made_if_its_janitor_is_killed_as_it_starts(tmp_path, monkeypatch):
    (script := tmp_path / "killed.py").write_text("import os; os.kill(os.getpid(), 9)")
    monkeypatch.setattr(janitor, "__file__", str(script))
    with pytest.raises(LaunchError, match="killed as it started"), scratch_folder(tmp_path):
        pass
    assert list(tmp_path.iterdir()) == [script]
