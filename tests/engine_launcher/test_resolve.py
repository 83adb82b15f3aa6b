"""The check of an engine's version."""

import pytest

from engine_launcher import EngineSpec, launch
from engine_launcher.resolve import resolve
from rollout import RolloutError


@pytest.fixture
def install_vllm(tmp_path, monkeypatch):
    def install(version):
        (tmp_path / "vllm.py").touch()
        if version:
            (tmp_path / "vllm-0.dist-info").mkdir()
            (tmp_path / "vllm-0.dist-info" / "METADATA").write_text(f"Name: vllm\nVersion: {version}\n")
        monkeypatch.setenv("PYTHONPATH", str(tmp_path))

    return install


@pytest.mark.parametrize("version", ["0.32.0", "0.32.0+cpu", "0.32.0rc1.dev5+g1a2b3c.d20261201", "0.100.1", "1.0"])
def test_vllm_from_the_minimum_on_is_taken(install_vllm, caplog, version):
    install_vllm(version)
    assert resolve(EngineSpec(model="m"), 1, 2).kind == "vllm" and not caplog.messages


@pytest.mark.parametrize("version", ["0.31.0", "0.9.2+cu128", "0.31.1.dev7+g1a2b3c"])
def test_an_older_vllm_is_refused_before_ray_starts(install_vllm, tiny_model, monkeypatch, version):
    install_vllm(version)
    monkeypatch.setattr("engine_launcher.fleet.ray_cluster", None)
    fix = r"pip install --upgrade 'vllm>=0\.32\.0'"
    with pytest.raises(RolloutError, match=fix), launch(EngineSpec(model=tiny_model, kind="vllm")):
        pass
    with pytest.raises(RolloutError, match=fix):
        resolve(EngineSpec(model="m", kind="auto"), 1, 2)


@pytest.mark.parametrize("version", ["0.1.dev1+g1a2b3c", "dev", None])
def test_a_build_that_does_not_know_its_release_is_taken_with_a_warning(install_vllm, caplog, version):
    install_vllm(version)
    assert resolve(EngineSpec(model="m"), 1, 2).kind == "vllm"
    assert "is 0.32.0 or newer" in caplog.text
