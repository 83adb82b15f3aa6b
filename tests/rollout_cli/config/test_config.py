import json
import re
import sys
from pathlib import Path

import pytest
import typer.main

from engine_launcher import EngineSpec
from rollout import RolloutError, load_reward, read_tasks
from rollout.chat.codec import ChatCodec, ChatOptions
from rollout.runs.folder import RunFolder
from rollout.runs.identity import run_identity
from rollout_cli.config.files import FIELDS, SHIPPED, config_as_saved, load_config, read_values
from rollout_cli.config.help import commented_config, help_for
from rollout_cli.main import app
from rollout_cli.resources import share_gpus
from tests.support.trajectories import chat
from trainer_bridge import TrainerSpec


def test_overrides_are_typed_by_their_key():
    overrides = ["seed=7", "trainer.learning_rate=2e-5", "tasks.system=42", 'engine.args=["--a", "1"]']
    config = load_config("quickstart", [*overrides, "client.send_seeds=False", "engine.kind=vllm"])
    assert (config.trainer.learning_rate, config.tasks.system, config.engine.args) == (2e-5, "42", ("--a", "1"))
    assert (config.engine.seed, config.trainer.seed, config.schedule.seed) == (7, 7, 7)
    assert (config.client.send_seeds, config.engine.kind) == (False, "vllm")


def test_paths_are_relative_to_where_they_were_written():
    config = load_config("gsm8k", ["tasks.train=mine.jsonl"])
    assert config.tasks.train == str(Path.cwd() / "mine.jsonl")
    assert load_config("quickstart").tasks.train == str(SHIPPED / "addition.jsonl")


def test_a_reward_is_the_same_in_another_folder_but_not_through_another_adapter():
    def identity(reward):
        return run_identity("train", load_config("quickstart", [f"reward={reward}"]), [], {})

    assert identity("trl=/a/mine.py:f") == identity("trl=/b/mine.py:f") != identity("verl=/a/mine.py:f")


def test_evaluation_samples_as_training_does_except_where_it_is_told_otherwise():
    config = load_config("quickstart", ["sampling.temperature=0.5", "eval_sampling.top_k=3"])
    assert (config.eval_sampling.temperature, config.eval_sampling.max_tokens, config.eval_sampling.top_k) == (
        0.5,
        12,
        3,
    )
    assert config.sampling.top_k == 0


def test_a_saved_configs_evaluation_still_follows_its_sampling(tmp_path):
    RunFolder(tmp_path, config_as_saved(load_config("quickstart", ["eval_sampling.temperature=0"])), {})
    sampling = load_config(str(tmp_path / "config.toml"), ["sampling.max_tokens=99"]).eval_sampling
    assert (sampling.max_tokens, sampling.temperature) == (99, 0)


def test_patterns_and_saved_datasets_are_found_beside_their_config(tmp_path):
    (folder := tmp_path / "try[1]").joinpath("saved").mkdir(parents=True)
    (folder / "a.jsonl").write_text('{"prompt": "one"}')
    (folder / "mine.toml").write_text('[tasks]\ntrain = "*.jsonl"\neval = "hf:saved@test"')
    values = read_values(str(folder / "mine.toml"))
    assert (read_tasks(values["tasks.train"]), values["tasks.eval"]) == ([{"prompt": "one"}], f"hf:{folder}/saved@test")
    assert "tasks.eval" not in read_values(str(folder / "mine.toml"), ["tasks.held_out=1"])


def test_task_sources_may_be_lists_datasets_and_named_sets():
    overrides = ['tasks.train=["a.csv", "hf:org/name"]', "eval_sets.one=b.csv", 'eval_sets.two=["c.csv"]']
    config, here = load_config("quickstart", overrides), Path.cwd()
    assert config.tasks.train == [str(here / "a.csv"), "hf:org/name"]
    assert config.eval_sets == {"one": str(here / "b.csv"), "two": [str(here / "c.csv")]}


def test_every_key_and_option_has_help():
    assert [key for key in FIELDS if not help_for(key)] == []
    commands = typer.main.get_command(app).commands.values()
    assert [own.name for command in commands for own in (command, *command.params) if not own.help] == []


@pytest.mark.parametrize("name", ["quickstart", "recall", "sentiment"])
def test_a_printed_config_is_the_same_config_also_with_its_defaults_switched_on(tmp_path, name):
    overrides = ["eval_sets.more=more.csv", 'sampling.stop=["a\\nb"]']
    text = commented_config(read_values(name, overrides))
    for version in (text, re.sub(r"^# (\w+ = )", r"\1", text, flags=re.MULTILINE)):
        (tmp_path / "mine.toml").write_text(version)
        assert load_config(str(tmp_path / "mine.toml")) == load_config(name, overrides)
    assert len(re.findall(r"^(?:# )?\w+ =", text, re.MULTILINE)) == len(FIELDS)


@pytest.mark.parametrize("prompt", ["one" + " two" * 40, [{"role": "user", "content": "one" + " two" * 40}]])
def test_an_overlong_prompt_is_named_by_its_row_and_refused_or_skipped(tiny_model, tmp_path, caplog, prompt):
    file = tmp_path / "tasks.jsonl"
    file.write_text("".join(json.dumps({"prompt": own}) + "\n" for own in ("one", prompt)))

    def read(*overrides):
        return load_config("quickstart", [f"model={tiny_model}", "tasks.system=", *overrides]).task_reader().read(file)

    length = len(ChatCodec(tiny_model, ChatOptions()).encode_task(prompt))
    assert len(read(f"engine.max_model_len={length + 1}")) == 2
    with pytest.raises(RolloutError, match=f"line 2: the prompt has {length} tokens, over the limit of {length - 1}"):
        read(f"engine.max_model_len={length}")
    assert read("tasks.max_prompt_tokens=30", "tasks.overlong=skip") == [{"prompt": "one"}] and "line 2" in caplog.text


def test_a_huge_prompt_is_refused_without_counting_all_its_tokens(tiny_model, tmp_path):
    (tmp_path / "tasks.jsonl").write_text(json.dumps({"prompt": "long " * 1_600_000}))
    reader = load_config("quickstart", [f"model={tiny_model}", "tasks.max_prompt_tokens=30"]).task_reader()
    with pytest.raises(RolloutError, match="line 1: the prompt is far over the limit of 30 tokens"):
        reader.read(tmp_path / "tasks.jsonl")


def test_a_runs_saved_config_reads_back_the_same(tmp_path):
    config = load_config("quickstart", ["seed=3", "eval_sets.a=b.csv", 'sampling.stop=["a"]'])
    RunFolder(tmp_path, config_as_saved(config), {})
    assert load_config(str(tmp_path / "config.toml")) == config


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("trainer.learning_rte=1", "command line: unknown key .* Did you mean 'trainer.learning_rate'"),
        ("temperature=0.7", "Did you mean 'sampling.temperature'"),
        ("engine.model=m", "Set 'model' instead"),
        ("steps=many", "steps cannot be 'many'"),
        ("steps=0", "steps must be above 0"),
        ("trainer.algorithm=grpo stream.group_size=1", "2 or more"),
        ("take_turns=true stream.max_staleness=1", "unset max_staleness"),
        ("trainer.workers=2 trainer.gpus=0.5", "a whole GPU each"),
        ("trainer.lora_alpha=8", "set lora_rank"),
        ("engine.lora_rank=8", "Set 'trainer.lora_rank' instead"),
        ("trainer.decay=cosine trainer.warmup_steps=12", "above the 12 warmup_steps"),
        ("eval_sets=a eval_sets.b=c", "eval_sets cannot be"),
        ("steps", "not key=value"),
        ("engine.kind=vlm", "engine: unknown kind 'vlm'. Did you mean 'vllm'"),
        ("sampling.temperature=0", "above 0"),
    ],
)
def test_a_bad_override_is_named(override, message):
    with pytest.raises(RolloutError, match=message):
        load_config("quickstart", override.split())


@pytest.mark.parametrize(
    ("text", "message"),
    [("[stream]\ngroupsize = 1", "Did you mean 'stream.group_size'"), ("a = \n", "line 1"), ("", "'model' is missing")],
)
def test_a_bad_file_is_named(tmp_path, text, message):
    (tmp_path / "mine.toml").write_text(text)
    with pytest.raises(RolloutError, match=f"mine.toml: .*{message}"):
        load_config(str(tmp_path / "mine.toml"))


def test_rewards_load_from_a_file_or_a_module_in_the_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.path", sys.path[:])
    Path("my_rewards.py").write_text("def score(task, completion): return 3\ndef lone(text): return 1")
    assert load_reward("my_rewards.py:score")({}, None) == load_reward("my_rewards:score")({}, None) == 3
    for name, message in [
        ("maths", "Did you mean 'math'"),
        ("my_rewards.py:scor", "Did you mean 'score'"),
        ("my_rewards.py:lone", "must take the arguments .task, completion"),
        ("missing.py:score", "does not exist"),
        ("missing:score", "No module named 'missing'"),
    ]:
        with pytest.raises(RolloutError, match=message):
            load_reward(name)


@pytest.mark.parametrize(
    ("gpus", "engine_gpus", "shares"),
    [(0, None, (0, 0)), (1, None, (0.5, 0.5)), (8, None, (1, 1)), (1, 0.25, (0.25, 0.75)), (1, 1, (1, 1))],
)
def test_engines_and_trainer_share_the_gpus_that_there_are(gpus, engine_gpus, shares):
    engine, trainer = share_gpus(EngineSpec(model="m", gpus=engine_gpus), TrainerSpec(model="m"), gpus)
    assert (engine.gpus, trainer.gpus) == shares


@pytest.mark.parametrize(("gpus", "shares"), [(0, (0, 0)), (3, (0.5, 1)), (4, (1, 1))])
def test_several_workers_get_whole_gpus_and_the_engines_the_rest(gpus, shares):
    engine, trainer = share_gpus(EngineSpec(model="m", replicas=2), TrainerSpec(model="m", workers=2), gpus)
    assert (engine.gpus, trainer.gpus) == shares


def test_template_variables_are_overridden_one_by_one_and_belong_to_the_run(tmp_path):
    (tmp_path / "mine.toml").write_text(
        'trust_remote_code = true\n[client.chat_template_kwargs]\nreasoning_effort = "low"'
    )
    required = ["model=m", "steps=1", "tasks.train=t", "reward=math"]
    config = load_config(str(tmp_path / "mine.toml"), [*required, "client.chat_template_kwargs.enable_thinking=False"])
    assert config.client.chat_template_kwargs == {"reasoning_effort": "low", "enable_thinking": False}
    assert config.engine.trust_remote_code and config.trainer.trust_remote_code
    with RunFolder(tmp_path / "run", config_as_saved(config), run_identity("train", config, [], {})) as run:
        run.write_config()
        run.write_part(1, "train", 1, [[chat("a")]])
    assert load_config(str(tmp_path / "run" / "config.toml")) == config
    other = load_config(str(tmp_path / "mine.toml"), required)
    with pytest.raises(RolloutError, match="chat_template_kwargs was"):
        RunFolder(tmp_path / "run", config_as_saved(other), run_identity("train", other, [], {}))
