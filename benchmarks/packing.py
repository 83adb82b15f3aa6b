"""The positions that packing wastes, and what packing and shared prefixes do to a training step's time."""

import argparse
import time

from benchmarks.report import print_machine, print_ratio, spread
from tests.support.trajectories import long_tailed_groups
from trainer_bridge import PPOTrainer, TrainerSpec, collate
from trainer_bridge.ppo.passes.packing import positions_spent, split_packed, split_padded

BUDGET = 8192
LAYOUTS = {"padded": {"packing": False}, "packed": {"share_prefixes": False}, "packed and shared": {}}


def report_waste():
    print(f"Wasted positions: 32 groups of 8, a budget of {BUDGET}, 20 batches")
    batches = [long_tailed_groups(seed, 32, 8, prompt=100, reply=200) for seed in range(20)]
    batches = [
        dict(enumerate(episode.rows[0].token_ids[:-1] for group in groups for episode in group)) for groups in batches
    ]
    whole = [1 - _tokens(rows) / len(rows) / max(map(len, rows.values())) for rows in batches]
    print(f"  one padded tensor: {spread(whole, 3)}")
    for workers in (1, 2, 8):
        padded, packed = [], []
        for rows in batches:
            padded.append(1 - _tokens(rows) / positions_spent(split_padded(rows, BUDGET, workers), workers))
            plans = split_packed(rows, BUDGET, workers, share=True)
            packed.append(1 - sum(plan.size for plan in plans) / positions_spent(plans, workers))
        print(
            f"  {workers} workers: sorted and padded {spread(padded, 3)}, packed {spread(packed, 3)}; target under 0.05"
        )


def report_time(model, rounds):
    trainers = {
        name: PPOTrainer(TrainerSpec(model=model, algorithm="grpo", micro_batch_tokens=1024, **layout))
        for name, layout in LAYOUTS.items()
    }
    for prompt, reply in ((150, 15), (15, 80)):
        print(f"A step on 2 groups of 4, with a median of {prompt} prompt and {reply} reply tokens")
        seconds = {name: [] for name in trainers}
        for seed in range(rounds):
            batch = collate(long_tailed_groups(seed, 2, 4, prompt, reply))
            for name, trainer in trainers.items():
                start = time.perf_counter()
                trainer.step(batch)
                seconds[name].append(time.perf_counter() - start)
        for name in list(LAYOUTS)[1:]:
            print_ratio(f"  {name}, over padded", seconds[name], seconds["padded"], "none")


def _tokens(rows):
    return sum(map(len, rows.values()))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=3, help="of timing; 0 leaves that out")
    options = parser.parse_args()
    print_machine()
    report_waste()
    if options.rounds:
        report_time(options.model, options.rounds)
