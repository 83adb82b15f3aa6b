"""Sets up TRL's trainer. As a program, it is one of two processes that train together."""

import json
import sys
from contextlib import nullcontext
from pathlib import Path

import torch

from rollout import BlockingClient
from trainer_bridge import TrlRollouts

TASKS = [{"prompt": [{"role": "user", "content": "one" + " two" * count}], "count": count} for count in range(1, 5)]


def new_trl_trainer(model, out, rollout_func, reward=TrlRollouts.reward, peft_config=None, **settings):
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    defaults = {"per_device_train_batch_size": 8, "num_generations": 4, "max_completion_length": 4, "max_steps": 3}
    defaults |= {"temperature": 0.7, "learning_rate": 2e-3, "lr_scheduler_type": "constant", "logging_steps": 1}
    plain = {"use_cpu": True, "bf16": False, "report_to": "none", "save_strategy": "no", "disable_tqdm": True}
    return GRPOTrainer(
        model,
        reward_funcs=reward,
        args=GRPOConfig(str(out), **plain | defaults | settings),
        train_dataset=Dataset.from_list(TASKS),
        rollout_func=rollout_func,
        peft_config=peft_config,
    )


def record_gaps(trainer):
    """For each pass, how far TRL's own logprobs are from the engine's, on the tokens that TRL trains on."""
    gaps, compute_loss = [], trainer._compute_loss

    def recording(model, inputs):
        ids, mask = (torch.cat([inputs[f"prompt_{name}"], inputs[f"completion_{name}"]], 1) for name in ("ids", "mask"))
        with torch.no_grad():
            own = trainer._get_per_token_logps_and_entropies(model, ids, mask, inputs["completion_ids"].shape[1])[0]
        trained = (inputs["completion_mask"] * inputs["tool_mask"]).bool()
        gaps.append(float((own - inputs["sampling_per_token_logps"])[trained].abs().max()))
        return compute_loss(model, inputs)

    trainer._compute_loss = recording
    return gaps


def main(model, url, out, rank):
    torch.distributed.init_process_group("gloo", Path(out, "store").as_uri(), world_size=2, rank=int(rank))
    with BlockingClient(url) if rank == "0" else nullcontext() as client:
        matches = []

        def reward(prompts, completion_ids, **_):
            return [float(ids[0]) for ids in completion_ids]

        def rollout_func(prompts, trainer):
            rows = rollouts(prompts, trainer)
            texts = trainer.processing_class.batch_decode(rows["prompt_ids"])
            matches.extend(f"{own[0]['content']}<|im_end|>" in text for own, text in zip(prompts, texts, strict=True))
            return rows

        rollouts = TrlRollouts(client)
        trainer = new_trl_trainer(model, out, rollout_func, reward, per_device_train_batch_size=6)
        gaps = record_gaps(trainer)
        trainer.train()
    Path(out, f"{rank}.json").write_text(json.dumps([trainer.accelerator.num_processes, all(matches), gaps]))


if __name__ == "__main__":
    main(*sys.argv[1:])
