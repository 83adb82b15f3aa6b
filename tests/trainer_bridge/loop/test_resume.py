import os
import signal
from pathlib import Path

import pandas
import pytest
import torch
from safetensors.torch import load_file

from rollout import BlockingClient, RolloutError, Sampling, single_turn
from tests.support.gradients import optimizer_state
from trainer_bridge import PPOTrainer, Schedule, TrainerSpec, train

TASKS = [{"prompt": f"number {number}"} for number in range(5)]
agent = single_turn(lambda task, completion: float(completion.token_ids.mean() / 100))


@pytest.fixture
def run(embedded_url, tiny_model):
    def run(out, steps=6, tasks=TASKS, change=lambda trainer: None, **options):
        trainer = PPOTrainer(TrainerSpec(model=tiny_model, learning_rate=1e-3, minibatches=2, kl_coef=0.1, gpus=0))
        change(trainer)
        schedule = Schedule(steps=steps, group_size=2, groups_per_step=2, checkpoint_every=2, keep_checkpoints=2)
        with BlockingClient(embedded_url) as client:
            sampling = Sampling(max_tokens=4)
            return train(client, trainer, agent, tasks, out=out, schedule=schedule, sampling=sampling, **options)

    return run


def before_calls(method, numbers, action):
    def change(trainer):
        original, calls = getattr(trainer, method), iter(range(1, 100))
        setattr(trainer, method, lambda argument: (next(calls) in numbers and action(), original(argument))[1])

    return change


def checkpoints(out):
    return sorted(int(path.name.removeprefix("step-")) for path in (out / "checkpoints").iterdir())


def test_a_run_that_crashed_ends_where_an_unbroken_one_does(run, tmp_path):
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    expected = run(whole)
    with pytest.raises(ZeroDivisionError):
        run(broken, change=before_calls("step", [4], lambda: 1 / 0))
    assert checkpoints(broken) == [2]
    history = run(broken)

    assert [metrics["reward"] for metrics in history] == [metrics["reward"] for metrics in expected]
    assert checkpoints(broken) == [4, 6]
    for file in ("model.safetensors", "value_head/weights.safetensors"):
        states = [load_file(out / "checkpoints/step-000006" / file) for out in (whole, broken)]
        torch.testing.assert_close(*states, atol=1e-4, rtol=0)
    states = [optimizer_state(out / "checkpoints/step-000006") for out in (whole, broken)]
    torch.testing.assert_close(*states, atol=1e-4, rtol=0)
    frames = [
        pandas.read_parquet(out / "trajectories")[["step", "epoch", "task_id", "text"]] for out in (whole, broken)
    ]
    pandas.testing.assert_frame_equal(*frames)


def ctrl_c(trainer):
    before_calls("step", [3], lambda: os.kill(os.getpid(), signal.SIGINT))(trainer)


def repeated_sigterm(trainer):
    before_calls("step", [3], lambda: [signal.raise_signal(signal.SIGTERM) for _ in range(2)])(trainer)
    before_calls("save_checkpoint", [2], lambda: signal.raise_signal(signal.SIGTERM))(trainer)


@pytest.mark.parametrize("stop", [ctrl_c, repeated_sigterm])
def test_a_stop_waits_for_the_training_step_and_saves_it(run, tmp_path, stop):
    with pytest.raises(KeyboardInterrupt):
        run(tmp_path, change=stop)
    assert checkpoints(tmp_path) == [2, 3]
    assert [metrics["step"] for metrics in run(tmp_path, steps=4)] == [0, 1, 2, 3, 4]


# The proof makes three.
@pytest.mark.parametrize(("failing_saves", "left"), [(range(7, 99), [2]), ([7], [2, 3])], ids=["lasting", "passing"])
def test_a_full_disk_is_named_and_spares_the_last_checkpoint(run, tmp_path, failing_saves, left):
    with pytest.raises(RolloutError, match="the disk is full"):
        run(tmp_path, change=before_calls("save_weights", failing_saves, lambda: Path("/dev/full").write_text("0")))
    assert checkpoints(tmp_path) == left and not list(tmp_path.rglob(".*"))
    assert len(run(tmp_path, steps=3)) == 4


def test_other_tasks_and_a_damaged_checkpoint_are_refused(run, tmp_path):
    run(tmp_path, steps=1)
    with pytest.raises(RolloutError, match="holds another run: tasks was"):
        run(tmp_path, tasks=TASKS[::-1])
    next(tmp_path.glob("checkpoints/step-000001/trainer/optimizer/*.safetensors")).unlink()
    with pytest.raises(RolloutError, match="restore all of trainer/optimizer"):
        run(tmp_path)
