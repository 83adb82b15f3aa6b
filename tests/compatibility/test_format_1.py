"""`format-1` was written by the first release, and is never written again: users have folders like it.

`run` is from `rollout train config.toml --out run`, on a tiny random model. `generated` is from the command in
`generate` below, and `from-python` has the small files of the call in `train_from_python`. Only their own path was
replaced, by `/FOLDER`.
"""

import json
import pickle
import shutil
from pathlib import Path

import pandas
import pytest

from engine_launcher.conformance.models import Reference
from rollout import BlockingClient, InputError, Position, Sampling, read_run, read_tasks, single_turn
from rollout.runs import folder as folder_module
from tests.support.commands import metrics_of, rollout
from trainer_bridge import Schedule, collate, train


@pytest.fixture
def folder(tmp_path):
    copy = shutil.copytree(Path(__file__).with_name("format-1"), tmp_path / "copy")
    for file in (*copy.glob("*/config.toml"), *copy.glob("*/identity.json")):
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
def test_it_resumes_from_its_own_config(folder):
    before = metrics_of(folder / "run")
    result = rollout("train", folder / "run" / "config.toml", "--out", folder / "run", "steps=3")
    assert result.returncode == 0, result.stderr
    *kept, new = metrics_of(folder / "run")
    assert kept == before and new["step"] == 3 and new["logprob_gap"] < 1e-3
    assert json.loads((folder / "run/checkpoints/step-000003/progress.json").read_text())["position"]["delivered"] == 6
    assert len(pandas.read_parquet(folder / "run" / "trajectories")) == 15


def resume_training(folder, url, *changes):
    """Like the next two, it returns the error's message."""
    return rollout("train", folder / "run" / "config.toml", "--out", folder / "run", *changes).stderr


def generate(folder, url, *changes):
    options = ["--model", folder / "model", "--url", url, "--tasks", folder / "tasks.jsonl", "--limit", 2, "--seed", 3]
    options += ["--group-size", 2, "--max-tokens", 4, "--temperature", 0.8, "--system", "one"]
    options += ["--reward", f"{folder}/reward.py:score", "--chat-template", folder / "model" / "chat_template.jinja"]
    return rollout("generate", "--out", folder / "generated", *options, *changes).stderr


def train_from_python(folder, url, group_size=2):
    with BlockingClient(url, model=folder / "model") as client, pytest.raises(InputError) as refusal:
        train(
            client,
            None,
            single_turn(lambda task, completion: len(completion.text)),
            read_tasks(folder / "tasks.jsonl"),
            out=folder / "from-python",
            schedule=Schedule(steps=1, group_size=group_size, groups_per_step=1),
            sampling=Sampling(max_tokens=4),
            eval_tasks={"a": read_tasks(folder / "held-out.jsonl")},
        )
    return str(refusal.value)


@pytest.mark.parametrize(
    ("name", "start"), [("run", resume_training), ("generated", generate), ("from-python", train_from_python)]
)
def test_every_saved_setting_is_still_compared(folder, embedded_url, monkeypatch, name, start):
    """A setting under a new name would not be compared, and any change to it would pass."""
    identities = []

    def stop(self, record, identity):
        identities.append(identity)
        raise InputError("compared")

    monkeypatch.setattr(folder_module.RunFolder, "_require_same", stop)
    assert "compared" in start(folder, embedded_url)
    assert json.loads((folder / name / "identity.json").read_text())["settings"].items() <= identities[0].items()


@pytest.mark.parametrize(
    ("start", "changes", "message"),
    [
        (resume_training, ["trainer.learning_rate=0.5"], "trainer.learning_rate was 0.001 and is now 0.5"),
        (resume_training, ["stream.group_size=3"], "group_size was 2 and is now 3"),
        (resume_training, ["seed=1"], "seed was 0 and is now 1"),
        (generate, ["--temperature", 1], "--temperature was 0.8 and is now 1.0"),
        (train_from_python, [3], "group_size was 2 and is now 3"),
    ],
)
def test_it_refuses_a_changed_setting(folder, embedded_url, start, changes, message):
    assert f"holds another run: {message}. Change" in start(folder, embedded_url, *changes)


def test_generate_resumes_it(folder, embedded_url):
    before = pandas.read_parquet(folder / "generated" / "trajectories")
    assert generate(folder, embedded_url, "--limit", 3) == ""
    after = pandas.read_parquet(folder / "generated" / "trajectories")
    assert after["group_id"].tolist()[:4] == before["group_id"].tolist() and after["task_id"].tolist()[4:] == [2, 2]


def test_records_that_a_user_pickled_still_load(folder):
    """The file has a group, the last turn as a `Conversation`, and a stream's position."""
    loaded = pickle.loads((folder / "records.pickle").read_bytes())
    for group, conversation, position in (loaded, pickle.loads(pickle.dumps(loaded))):
        assert collate([group]).token_ids.tolist() == [[5, 6]] and group[0].task_set is None
        assert (conversation.arrays, conversation.prompt_messages, conversation.stop_reason) == ({}, 1, "answered")
        assert position == Position(seed=1, tasks=3, shuffle=True, issued=2, pending=(1,))
