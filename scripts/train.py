"""Trains a model with PPO on your tasks and your reward. Copy it and change `reward`.

python scripts/train.py --tasks configs/addition.jsonl --out runs/mine
ray job submit --working-dir . -- python scripts/train.py --tasks TASKS --reward mine.py:reward --out /data/mine
"""

import argparse
from pathlib import Path

from engine_launcher import EngineSpec, launch, ray_cluster
from rollout import BlockingClient, Completion, Sampling, Task, load_reward, read_tasks, rewards, single_turn
from trainer_bridge import RayTrainer, Schedule, TrainerSpec, train


def reward(task: Task, completion: Completion) -> dict[str, float]:
    return {"right": rewards.last_number(task, completion), "finished": 0.2 * (completion.finish_reason == "stop")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tasks", type=Path, required=True)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--reward", help="file.py:function, in place of the one above")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--gpus", type=float, help="for the engine, and for the trainer; 0.5 shares one GPU")
    options = parser.parse_args()
    tasks = read_tasks(options.tasks)
    agent = single_turn(load_reward(options.reward) if options.reward else reward, system="Reply with only the number.")
    print(f"Writing {options.out.resolve()}", flush=True)

    with (
        ray_cluster(),
        RayTrainer(TrainerSpec(model=options.model, learning_rate=1e-5, gpus=options.gpus)) as trainer,
        launch(EngineSpec(model=options.model, gpus=options.gpus), log_dir=options.out / "logs") as engines,
        BlockingClient(engines, model=options.model) as client,
    ):
        train(
            client,
            trainer,
            agent,
            tasks,
            out=options.out,
            schedule=Schedule(steps=options.steps, groups_per_step=8, group_size=4),
            sampling=Sampling(max_tokens=12),
            on_step=lambda metrics: print(f"step {metrics['step']}: reward {metrics['reward']}", flush=True),
        )


if __name__ == "__main__":
    main()
