"""What `train` compares when a program resumes its run. Each call stops once the folder has been opened."""

import functools
import json
import shutil
import threading
import types
from pathlib import Path

import pytest

from rollout import BlockingClient, InputError, Sampling, read_tasks, rewards, single_turn, tool_loop, with_teacher
from rollout.runs.folder import RunFolder
from tests.support.commands import python
from trainer_bridge import PPOTrainer, RayTrainer, Schedule, TrainerSpec, train

RELEASED = Path(__file__).parents[2] / "compatibility" / "format-1"
EXACT = single_turn(rewards.exact)


class Opened(Exception):
    pass


@pytest.fixture
def start(embedded_url, tiny_model, tmp_path, monkeypatch, caplog):
    def stop(folder, tokenizer):
        folder.add_metrics({"step": 0})
        raise Opened

    def start(agent=EXACT, trainer=None, client=None, tasks=({"prompt": "one"},), **options):
        """Returns the warnings."""
        caplog.clear()
        trainer = trainer or types.SimpleNamespace(fixed_settings={})
        options = {"out": tmp_path / "run", "schedule": Schedule(steps=1)} | options
        with BlockingClient(embedded_url, **client or {}) as opened, pytest.raises(Opened):
            train(opened, trainer, agent, tasks, **options)
        return caplog.text

    monkeypatch.setattr(RunFolder, "write_tokenizer", stop)
    return start


def one(task, completion):
    return 1


def two(task, completion, weight=1):
    return 2 * weight


def weighted(weight):
    def reward(task, completion):
        return weight

    return reward


def defined(text):
    """The function `reward` of a script."""
    names = {"__name__": "__main__"}
    exec(text, names)
    return names["reward"]


class Judge:
    def __init__(self, **attributes):
        vars(self).update(attributes)

    def __call__(self, task, completion):
        return 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"algorithm": "grpo"}, "trainer.algorithm was 'ppo' and is now 'grpo'"),
        ({"learning_rate": 0.5}, "trainer.learning_rate was 1e-06 and is now 0.5"),
    ],
)
def test_the_built_in_trainer_may_change_only_how_it_runs(start, tiny_model, change, message):
    start(trainer=PPOTrainer(TrainerSpec(model=tiny_model)))
    assert start(trainer=PPOTrainer(TrainerSpec(model=tiny_model, micro_batch_tokens=64))) == ""
    with pytest.raises(InputError, match=message):
        start(trainer=PPOTrainer(TrainerSpec(model=tiny_model, **change)))


@pytest.mark.parametrize("kind", [PPOTrainer, RayTrainer])
def test_either_built_in_trainer_resumes_the_run_but_only_with_the_same_functions(start, tiny_model, kind):
    spec = TrainerSpec(model=tiny_model)
    start(trainer=PPOTrainer(spec, advantage=one))
    assert start(trainer=kind(spec, advantage=one)) == ""
    with pytest.raises(InputError, match=r"trainer\.advantage was .*trainer\.policy_loss was None"):
        start(trainer=kind(spec, advantage=two, policy_loss=one))


def test_another_trainer_is_compared_by_what_it_declares(start):
    start(trainer=types.SimpleNamespace(fixed_settings={"rate": 0.1, "loss": one}))
    with pytest.raises(InputError, match=r"trainer.rate was 0.1 and is now 0.2; trainer.loss was '\S+:one'"):
        start(trainer=types.SimpleNamespace(fixed_settings={"rate": 0.2, "loss": two}))


@pytest.mark.parametrize(
    ("before", "after", "message"),
    [
        (EXACT, single_turn(rewards.last_number), "agent.reward was 'exact' and is now 'last_number'"),
        (single_turn(one), single_turn(two), "was 'test_run_folder.py:one' and is now 'test_run_folder.py:two'"),
        (single_turn(lambda *_: 1), single_turn(lambda *_: 2), "the code of agent.reward"),
        (single_turn(rewards.isolated(one)), single_turn(rewards.isolated(two)), "agent.reward was"),
        (single_turn(rewards.regex("a")), single_turn(rewards.regex("b")), "agent.reward.pattern was 'a'"),
        (single_turn(rewards.from_verl(one)), single_turn(rewards.from_verl(two)), "compute_score was"),
        (single_turn(rewards.from_trl(one)), single_turn(rewards.from_trl(one, weights=[2])), "weights was None"),
        (single_turn(Judge(fixed_settings={"a": 1})), single_turn(Judge(fixed_settings={"a": 2})), "reward.a was 1"),
        (EXACT, single_turn(rewards.exact, system="Be brief."), "agent.system was None"),
        (EXACT, tool_loop(rewards.exact, [one]), "agent function was 'single_turn' and is now 'tool_loop'"),
        (tool_loop(one, [one]), tool_loop(one, [one], max_turns=3), "agent.max_turns was 10 and is now 3"),
        (tool_loop(one, [one]), tool_loop(one, [one, two]), "agent.tools was 'a list of 1'"),
    ],
)
def test_another_agent_or_reward_is_refused(start, before, after, message):
    start(before)
    assert start(before) == ""
    with pytest.raises(InputError, match=message):
        start(after)


def test_a_teacher_and_the_reward_under_it_are_compared(start, embedded_url, other_model):
    with BlockingClient(embedded_url) as teacher, BlockingClient(embedded_url, model=other_model) as other:
        start(with_teacher(EXACT, teacher))
        with pytest.raises(InputError, match=r"agent\.agent\.reward was 'exact'.*agent\.teacher was"):
            start(with_teacher(single_turn(one), other))


def test_another_chat_template_is_refused(start):
    start()
    with pytest.raises(InputError, match="chat template was None"):
        start(client={"chat_template": "{{ messages }}"})


def test_deadlines_may_change(start):
    start(tool_loop(one, [two], max_seconds=5))
    assert start(tool_loop(rewards.isolated(one, timeout=3), [two], max_seconds=9)) == ""


@pytest.mark.parametrize(
    "make",
    [
        weighted,
        lambda value: functools.partial(two, weight=value),
        lambda value: Judge(weight=value),
        lambda value: defined(f"def reward(task, completion): return {value!r}"),
        lambda value: defined(f"A = {value!r}\ndef part(): return A\ndef reward(task, completion): return part()"),
    ],
    ids=["closure", "partial", "object", "body", "global"],
)
def test_changed_code_or_values_resume_with_a_warning_and_are_not_saved(start, tmp_path, make):
    start(single_turn(make("secret-1")))
    assert start(single_turn(make("secret-1"))) == ""
    assert "the code of agent.reward" in start(single_turn(make("secret-2")))
    assert "secret" not in (tmp_path / "run" / "identity.json").read_text()


def test_what_cannot_be_compared_is_named_on_resuming(start):
    options = {"trainer": types.SimpleNamespace(), "agent": single_turn(Judge(lock=threading.Lock()))}
    assert start(**options) == ""
    assert "the trainer, a SimpleNamespace; the lock that agent.reward uses" in start(**options)


def test_an_unchanged_program_is_described_the_same_in_every_process(tmp_path, monkeypatch):
    script = (
        "from rollout import single_turn\n"
        "from rollout.runs.description import Description\n"
        "WORDS, thing = set('abcdefgh'), object()\n"
        "description = Description()\n"
        "description.add('agent', single_turn(lambda task, reply: task in {'x', 'y', 'z', 'w'} or (WORDS, thing)))\n"
        "print(description.settings, description.hashes)\n"
    )
    outputs = set()
    for seed in (1, 2):
        monkeypatch.setenv("PYTHONHASHSEED", str(seed))
        (file := tmp_path / f"copy{seed}.py").write_text("\n" * seed + script)
        outputs.add(python(file).stdout)
    assert len(outputs) == 1 and "<lambda>" in outputs.pop()


def test_a_run_of_the_first_release_resumes_and_is_told_what_it_lacks(start, tiny_model, tmp_path):
    record = shutil.copytree(RELEASED / "from-python", tmp_path / "run") / "identity.json"
    saved = json.loads(record.read_text())
    saved["settings"]["model"] = tiny_model
    record.write_text(json.dumps(saved))
    warnings = start(
        trainer=PPOTrainer(TrainerSpec(model=tiny_model)),
        tasks=read_tasks(RELEASED / "tasks.jsonl"),
        schedule=Schedule(steps=1, group_size=2, groups_per_step=1),
        sampling=Sampling(max_tokens=4),
        eval_tasks={"a": read_tasks(RELEASED / "held-out.jsonl")},
    )
    assert "has no record of" in warnings and "trainer.learning_rate" in warnings and "agent.reward" in warnings
