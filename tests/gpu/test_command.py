"""The whole of `rollout train` in float16, on a GPU if there is one."""

import pytest

from tests.support.commands import metrics_of, rollout


@pytest.mark.faults
def test_two_steps_in_float16(tiny_model, tmp_path):
    settings = [
        f"model={tiny_model}",
        "steps=2",
        "tasks.held_out=0",
        "engine.max_model_len=128",
        "engine.kind=embedded",
    ]
    result = rollout(
        "train", "quickstart", *settings, "engine.dtype=float16", "trainer.dtype=float16", "--out", tmp_path
    )
    assert result.returncode == 0, result.stderr
    _, *steps = metrics_of(tmp_path)
    print(result.stdout)
    assert len(steps) == 2
    for step in steps:
        assert 0 < step["logprob_gap"] < 0.01 and step["loss_scale"] > 1 and not step["skipped"]
