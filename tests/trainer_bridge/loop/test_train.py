import asyncio
import gc
import json
import sys
import urllib.request

import pandas
import pytest

from engine_launcher import EngineSpec, launch
from engine_launcher.conformance.models import VOCAB_SIZE, Reference, build_model, build_tokenizer
from rollout import BlockingClient, RolloutError, Sampling, read_run, rescore, single_turn
from rollout.blocking import examine_blocking
from rollout.dialects.vllm import VllmDialect
from tests.support.servers import engine_settings
from trainer_bridge import PPOTrainer, Schedule, TrainerSpec, collate, train

TASKS = [{"prompt": f"number {number}"} for number in range(6)]
prefers_low_ids = single_turn(lambda task, completion: float((completion.token_ids < VOCAB_SIZE // 4).mean()))


def run(engines, model, out, agent=prefers_low_ids, steps=1, trainer=None, on_step=None, via="auto", **settings):
    trainer = trainer or PPOTrainer(TrainerSpec(model=model, learning_rate=2e-3, dtype="float32", **settings))
    schedule = Schedule(
        steps=steps, group_size=8, groups_per_step=4, eval_samples=16, probe_tolerance=1e-3, weight_transport=via
    )
    sampling = Sampling(max_tokens=4, temperature=0.7)
    with BlockingClient(engines, model=model) as client:
        return train(
            client,
            trainer,
            agent,
            TASKS[:4],
            out=out,
            schedule=schedule,
            sampling=sampling,
            eval_tasks=TASKS[4:],
            on_step=on_step,
        )


@pytest.mark.parametrize("algorithm", ["ppo", "grpo"])
def test_training_raises_held_out_reward_with_matching_logprobs(embedded_url, tiny_model, tmp_path, algorithm):
    history = run(embedded_url, tiny_model, tmp_path, steps=20, algorithm=algorithm)
    assert history[-1]["eval_reward"] > history[0]["eval_reward"] + 0.3
    assert all(metrics["logprob_gap"] < 1e-4 and metrics["probe_gap"] < 1e-4 for metrics in history[1:])
    assert [json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()] == history
    assert [metrics["step"] for metrics in history if "eval_reward" in metrics] == [0, 10, 20]

    frame = pandas.read_parquet(tmp_path / "trajectories")
    assert not frame.duplicated(["group_id", "sample", "row"]).any()
    assert (frame["versions"].map(max) == frame["step"] - (frame["split"] == "train")).all()
    last = frame[frame["split"] == "eval"].iloc[-1]
    sampled = last["loss_mask"][1:] == 1
    expected = Reference(tmp_path / "checkpoints" / "step-000020")(last["token_ids"], 0.7)
    assert last["logprobs"][1:][sampled] == pytest.approx(expected[sampled], abs=1e-3)
    assert not list(tmp_path.glob(".*"))


def test_each_held_out_set_has_its_own_metrics_and_all_their_own_sampling(embedded_url, tiny_model, tmp_path):
    sets = {"easy": [{"prompt": "one", "score": 1}], "hard": [{"prompt": "two", "score": 0}] * 3}
    options = {"schedule": Schedule(steps=1, group_size=2, groups_per_step=1), "sampling": Sampling(max_tokens=4)}
    options |= {"eval_tasks": sets, "eval_sampling": Sampling(max_tokens=2, temperature=0, ignore_eos=True)}
    trainer, agent = PPOTrainer(TrainerSpec(model=tiny_model)), single_turn(lambda task, completion: task["score"])
    with BlockingClient(embedded_url) as client:
        _, last = train(client, trainer, agent, sets["easy"], out=tmp_path, **options)
        with pytest.raises(RolloutError, match="with letters, digits"):
            train(client, trainer, agent, sets["easy"], out=tmp_path, **options | {"eval_tasks": {"a/b": sets["easy"]}})
    assert [last[key] for key in ("eval/easy/reward", "eval/hard/reward", "eval_reward", "eval_length")] == [
        1,
        0,
        0.25,
        2,
    ]
    assert last["tokens_per_second"] > 0 and last["episode_seconds/engine"] > 0
    frame = pandas.read_parquet(tmp_path / "trajectories").fillna({"task_set": "train"})
    saved_sets = {group[0].task_set for group in read_run(tmp_path, split="eval")}
    assert saved_sets == set(frame["task_set"]) - {"train"}
    assert frame.groupby("task_set")["temperature"].agg(list).to_dict() == {
        "easy": [0] * 2,
        "hard": [0] * 6,
        "train": [1] * 2,
    }
    assert (tmp_path / "tokenizer.json").exists()


def test_an_adapter_learns_and_is_all_that_travels(embedded_url, tiny_model, tmp_path):
    with BlockingClient(embedded_url) as client:
        client.load_weights(tiny_model, 0)
    trainer = PPOTrainer(TrainerSpec(model=tiny_model, algorithm="grpo", learning_rate=5e-3, lora_rank=8, kl_coef=1e-3))
    try:
        history = run(embedded_url, tiny_model, tmp_path, steps=20, trainer=trainer)
    finally:
        with BlockingClient(embedded_url) as client:
            client.load_weights(tiny_model, 0)
    assert history[-1]["eval_reward"] > history[0]["eval_reward"] + 0.3
    assert all(metrics["logprob_gap"] < 1e-4 for metrics in history[1:])
    assert history[1]["kl"] == 0 < history[-1]["kl"]
    checkpoint = tmp_path / "checkpoints" / "step-000020"
    assert [file.name for file in checkpoint.glob("*.safetensors")] == ["adapter_model.safetensors"]
    assert Reference(checkpoint)([5, 6, 7]) == pytest.approx(trainer.logprobs([5, 6, 7]), abs=1e-4)


def test_engines_that_take_turns_sleep_only_while_the_trainer_steps(embedded_url, tiny_model, tmp_path):
    seen = []

    def noting_sleep(name, result):
        with urllib.request.urlopen(f"{embedded_url}/is_sleeping") as reply:
            seen.append((name, json.load(reply)["is_sleeping"]))
        return result

    spec = TrainerSpec(model=tiny_model, dtype="float32", learning_rate=1e-3, offload=True)
    trainer = PPOTrainer(spec, advantage=lambda batch: noting_sleep("step", batch.rewards))
    agent = single_turn(lambda task, completion: noting_sleep("reward", 1.0))
    schedule = Schedule(steps=2, group_size=1, groups_per_step=1, take_turns=True, probe_tolerance=1e-3)
    with BlockingClient(embedded_url) as client:
        history = train(client, trainer, agent, TASKS, out=tmp_path, schedule=schedule, sampling=Sampling(max_tokens=4))
    assert seen == [("reward", False), ("step", True)] * 2
    assert history[2]["logprob_gap"] < 1e-4 and history[2]["engine_faults"] == 0


def test_a_saved_run_is_scored_again_trained_on_and_exported(embedded_url, tiny_model, tmp_path):
    history = run(embedded_url, tiny_model, tmp_path, steps=2)
    assert [len(list(read_run(tmp_path, **options))) for options in ({}, {"split": "eval"})] == [8, 4]
    saved = list(read_run(tmp_path, steps=[1]))
    batch, result = collate(saved), PPOTrainer(TrainerSpec(model=tiny_model, dtype="float32")).step(collate(saved))
    assert result.metrics["loss"] == pytest.approx(history[1]["loss"], abs=1e-6)
    rescored = asyncio.run(rescore(saved, lambda task, completion: len(completion.token_ids)))
    assert collate(rescored).rewards.tolist() == batch.loss_mask.sum(1).tolist()
    assert saved[0][0].messages == [
        {"role": "user", "content": saved[0][0].task["prompt"]},
        {"role": "assistant", "content": saved[0][0].rows[0].text},
    ]


def test_an_engine_that_ignores_updates_is_caught_before_the_first_step(
    embedded_url, tiny_model, reference, tmp_path, monkeypatch
):
    with BlockingClient(embedded_url) as client:
        client.load_weights(tiny_model, 0)
    load_weights = VllmDialect.load_weights
    monkeypatch.setattr(VllmDialect, "load_weights", lambda self, _, version: load_weights(self, tiny_model, version))
    trainer = PPOTrainer(TrainerSpec(model=tiny_model, dtype="float32"))
    with pytest.raises(RolloutError, match="differ from the trainer's"):
        run(embedded_url, tiny_model, tmp_path, trainer=trainer, via="files")
    assert not (tmp_path / "trajectories").exists()
    assert trainer.logprobs([5, 6, 7]) == pytest.approx(reference([5, 6, 7]), abs=1e-4)


def test_a_trainer_that_ignores_the_changed_weights_proves_nothing(embedded_url, tiny_model, tmp_path):
    trainer = PPOTrainer(TrainerSpec(model=tiny_model, dtype="float32"))
    trainer.load_weights = lambda folder: None
    with pytest.raises(RolloutError, match="fix its load_weights"):
        run(embedded_url, tiny_model, tmp_path, trainer=trainer)


def test_a_step_without_one_good_episode_stops_the_run_with_the_traceback(embedded_url, tiny_model, tmp_path):
    with pytest.raises(RolloutError, match=r"(?s)episodes of step 0 failed.*KeyError: 'answer'"):
        run(embedded_url, tiny_model, tmp_path, agent=single_turn(lambda task, completion: task["answer"]))
    assert set(pandas.read_parquet(tmp_path / "trajectories")["status"]) == {"failed"}


def test_a_failed_update_keeps_the_steps_weights_and_metrics(embedded_url, tiny_model, tmp_path, monkeypatch):
    load_weights = VllmDialect.load_weights

    async def fail_at_version_two(self, path, version):
        await load_weights(self, path if version < 2 else "/no/folder", version)

    monkeypatch.setattr(VllmDialect, "load_weights", fail_at_version_two)
    seen = []
    with pytest.raises(RolloutError, match="version 2"):
        run(
            embedded_url, tiny_model, tmp_path, steps=5, on_step=lambda metrics: seen.append(dict(metrics)), via="files"
        )
    assert (tmp_path / "checkpoints" / "step-000002" / "model.safetensors").exists()
    assert json.loads((tmp_path / "metrics.jsonl").read_text().splitlines()[-1])["step"] == 2
    # The engine may be left paused, which the next client's update must get over.
    monkeypatch.undo()
    history = run(embedded_url, tiny_model, tmp_path, steps=2, on_step=seen.append)
    assert [metrics["step"] for metrics in history if "eval_reward" in metrics] == [0, 2]
    assert [(own["step"], "eval_reward" in own) for own in seen] == [(0, True), (1, False), (2, False), (2, True)]


def test_a_wrong_tokenizer_stops_the_run_before_the_first_step(embedded_url, tmp_path):
    model = build_model(tmp_path / "model")
    build_tokenizer(corpus="Invent a name").save_pretrained(model)
    with pytest.raises(RolloutError, match=r"not ready for training\. tokenizer"):
        run(embedded_url, model, tmp_path)


@pytest.mark.vllm
def test_vllm_on_raw_logprobs_is_caught_by_the_doctor_and_by_training(tiny_model, tmp_path):
    args = ("--logprobs-mode", "raw_logprobs", "--no-enable-scale-out")
    spec = EngineSpec(model=tiny_model, args=args, plugin=False, threads=1, **engine_settings("vllm"))
    with launch(spec, log_dir=tmp_path) as engines:
        with BlockingClient(engines) as client:
            assert list(client.routes.values()) == ["/v1/completions"]
            ((check, _, detail),) = [finding for finding in examine_blocking(client) if finding.status == "fail"]
        assert check == "temperature" and "--logprobs-mode processed_logprobs" in detail
        with pytest.raises(RolloutError, match="leave out temperature"):
            run(engines, tiny_model, tmp_path)


def test_the_interpreters_settings_are_restored_after_a_failed_run(embedded_url, tiny_model, tmp_path):
    before, during = (sys.getswitchinterval(), 0), []

    def on_step(_):
        during.extend((sys.getswitchinterval(), gc.get_freeze_count()))
        raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        run(embedded_url, tiny_model, tmp_path, on_step=on_step)
    assert during[0] < before[0] and during[1]
    assert (sys.getswitchinterval(), gc.get_freeze_count()) == before
