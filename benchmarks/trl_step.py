"""A whole GRPO step of the quickstart task, here and in TRL's `GRPOTrainer`: `make benchmark-trl`.

The two alternate, a step each, so that both have all cores and see the same machine.
"""

import argparse
import queue
import statistics
import tempfile
import threading
import time
from pathlib import Path

import torch
from datasets import Dataset
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from benchmarks.report import print_machine, print_ratio, spread
from engine_launcher import launch, ray_cluster
from rollout import BlockingClient, Completion, load_reward, task_messages
from rollout_cli.config.files import load_config
from trainer_bridge import RayTrainer, train

WARM_UP_STEPS = 1


class StepGate(TrainerCallback):
    """Holds TRL between its steps. `take_step` lets it make one, and returns the seconds."""

    def __init__(self):
        self._go, self._done = queue.Queue(), queue.Queue()

    def on_train_begin(self, *_, **__):
        self._done.put(None)
        self._go.get()

    def on_step_end(self, *_, **__):
        self.on_train_begin()

    def start(self, trainer):
        threading.Thread(target=trainer.train, daemon=True).start()
        self._done.get(timeout=600)

    def take_step(self):
        start = time.perf_counter()
        self._go.put(None)
        self._done.get(timeout=600)
        return time.perf_counter() - start


def new_trl_trainer(config, tasks, out, gate):
    score = load_reward(config.reward)

    def reward(completions, completion_ids, answer, **_):
        reasons = ["stop" if ids[-1] == trainer.processing_class.eos_token_id else "length" for ids in completion_ids]
        replies = [
            Completion(None, None, reply[0]["content"], why, ())
            for reply, why in zip(completions, reasons, strict=True)
        ]
        return [sum(score({"answer": right}, reply).values()) for right, reply in zip(answer, replies, strict=True)]

    rows = [{**task, "prompt": task_messages(task, system=config.tasks.system)} for task in tasks]
    arguments = GRPOConfig(
        str(out),
        per_device_train_batch_size=config.schedule.groups_per_step * config.schedule.group_size,
        num_generations=config.schedule.group_size,
        max_completion_length=config.sampling.max_tokens,
        learning_rate=config.trainer.learning_rate,
        lr_scheduler_type="constant",
        activation_checkpointing=config.trainer.gradient_checkpointing,
        model_init_kwargs={"dtype": torch.float32},
        bf16=False,
        use_cpu=True,
        max_steps=config.schedule.steps,
        logging_strategy="no",
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    trainer = GRPOTrainer(config.model, reward, arguments, Dataset.from_list(rows), callbacks=[gate])
    return trainer


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", help="changes to the quickstart's config, for both sides")
    # One step more than is timed, because the last one also writes a checkpoint.
    fixed = ["steps=9", "trainer.algorithm=grpo", "trainer.dtype=float32", "trainer.gpus=0", "engine.gpus=0"]
    config = load_config("quickstart", [*fixed, *parser.parse_args().overrides])
    tasks, gate, ours, theirs = config.task_reader().read(config.tasks.train), StepGate(), [], []
    started = 0.0

    def on_step(metrics):
        nonlocal started
        if 0 < metrics["step"] < config.schedule.steps:
            ours.append(time.perf_counter() - started)
            theirs.append(gate.take_step())
        started = time.perf_counter()

    with (
        tempfile.TemporaryDirectory() as out,
        ray_cluster(),
        RayTrainer(config.trainer) as trainer,
        launch(config.engine, log_dir=out) as engines,
        BlockingClient(engines, model=config.model) as client,
    ):
        gate.start(trl := new_trl_trainer(config, tasks, Path(out, "trl"), gate))
        options = {"schedule": config.schedule, "sampling": config.sampling, "on_step": on_step}
        history = train(client, trainer, config.agent_config().load_agent(), tasks, out=Path(out, "ours"), **options)

    assert trl.model.is_gradient_checkpointing == config.trainer.gradient_checkpointing
    print_machine()
    ours, theirs, timed = ours[WARM_UP_STEPS:], theirs[WARM_UP_STEPS:], history[1 + WARM_UP_STEPS : -1]
    print(f"TRL: {spread(theirs, 1)} s a step\nOurs: {spread(ours, 1)} s a step")
    for phase in ("generate", "train", "update"):
        print(f"  {phase}: {spread([metrics[f'seconds/{phase}'] for metrics in timed], 1)} s")
    print(f"  positions saved by sharing prefixes: {spread([metrics['positions_shared'] for metrics in timed])}")
    for name, trl_name in (("length", "completions/mean_length"), ("reward", "reward")):
        values, trls = [metrics[name] for metrics in timed], trl._metrics["train"][trl_name][WARM_UP_STEPS:]
        print(f"Mean {name}: {statistics.mean(values):.2f} here, {statistics.mean(trls):.2f} in TRL")
    print_ratio("Our time over TRL's", ours, theirs, "at most 0.8")


if __name__ == "__main__":
    main()
