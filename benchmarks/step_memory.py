"""Peak memory of saving, reading and training on one step of skewed lengths, in bytes a token on top of its episodes.

Each measurement has a fresh process, and counts all that its resident memory gains. Training runs from `collate`
to the step's metrics, with a stand-in for the model's forward pass, whose memory depends only on the microbatch.
"""

import argparse
import multiprocessing
import pickle
import re
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks.report import print_machine
from rollout import Completion, Row, Trajectory, read_run
from rollout.records import Group, VersionSpan
from rollout.runs.folder import RunFolder

MODEL = str(Path(__file__).parents[1] / "tests/compatibility/format-1/model")
GROUP_SIZE, PROMPT, MEDIAN_REPLY, LONGEST = 8, 500, 8000, 100_000
TARGET = 16
SENDING = "pickle for a Ray worker"
TRAINERS = {
    "train, GRPO": {"algorithm": "grpo"},
    "train, PPO with KL and 4 minibatches": {"algorithm": "ppo", "kl_coef": 0.1, "minibatches": 4},
}


def skewed_groups(tokens: int, longest: int = LONGEST) -> list[Group]:
    """Replies have log-normal lengths with a sigma of 1, and 4 characters of text for each token."""
    rng, groups = np.random.default_rng(0), []

    def episode(prompt: np.ndarray, sample: int) -> Trajectory:
        length = int(np.clip(MEDIAN_REPLY * rng.lognormal(), 1, longest - PROMPT))
        ids, logprobs = rng.integers(0, 150_000, length, np.int32), -rng.standard_exponential(length, np.float32)
        text = rng.integers(97, 123, 4 * length, np.uint8).tobytes().decode()
        row = Row.from_turn(prompt, Completion(ids, logprobs, text, "stop", (VersionSpan(0, 0, length),)), 1.0)
        messages = [{"role": "assistant", "content": text}]
        return Trajectory(str(len(groups)), sample, 0, {"prompt": "q"}, (row,), rng.random(), messages=messages)

    while count_tokens(groups) < tokens:
        prompt = rng.integers(0, 150_000, PROMPT, np.int32)
        groups.append([episode(prompt, sample) for sample in range(GROUP_SIZE)])
    return groups


def count_tokens(groups: list[Group]) -> int:
    return sum(len(episode.rows[0].token_ids) for group in groups for episode in group)


def resident(name: str) -> int:
    return 1024 * int(re.findall(rf"{name}:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def measured(work: Callable[[], object]) -> tuple[int, float, float]:
    """Runs `work` in a thread. Returns the memory gained at its peak, its time, and this thread's longest stall."""
    # Resets the peak.
    Path("/proc/self/clear_refs").write_text("5")
    before, start, stall = resident("VmRSS"), time.perf_counter(), 0.0
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(work)
        while not running.done():
            tick = time.perf_counter()
            time.sleep(0.005)
            stall = max(stall, time.perf_counter() - tick - 0.005)
        running.result()
    return resident("VmHWM") - before, time.perf_counter() - start, stall


def save(folder: Path, groups: list[Group]) -> None:
    with RunFolder(folder, {}, {}) as run:
        run.write_part(1, "train", 1, groups)


def measure_saving(folder: Path, tokens: int) -> tuple[int, float, float]:
    save(folder / "imports", skewed_groups(1, 1000))
    groups = skewed_groups(tokens)
    return measured(lambda: save(folder / "run", groups))


def measure_reading(folder: Path) -> tuple[int, float, float]:
    list(read_run(folder / "imports"))
    groups: list[Group] = []
    gained, seconds, stall = measured(lambda: groups.extend(read_run(folder / "run")))
    for episode in (episode for group in groups for episode in group):
        (row,), (message,) = episode.rows, episode.messages
        gained -= row.token_ids.nbytes + row.logprobs.nbytes + len(row.text) + len(message["content"])
    return gained, seconds, stall


def measure_training(settings: dict, tokens: int) -> tuple[int, float, float]:
    import torch

    from trainer_bridge import PPOTrainer, TrainerSpec, collate
    from trainer_bridge.loop.gap import logprob_gap, staleness
    from trainer_bridge.ppo.policy import Policy, PolicyOutput

    def forward(policy: Policy, samples: dict) -> PolicyOutput:
        count = sum(int(sample.mask.sum()) for sample in samples.values())
        return PolicyOutput(policy.value_head.bias - torch.rand(2, count), None)

    def step(groups: list[Group]) -> None:
        batch = collate(groups)
        result = trainer.step(batch)
        logprob_gap(batch, result, 0)
        staleness(batch, result, 0)

    trainer = PPOTrainer(TrainerSpec(model=MODEL, gpus=0, **settings))
    Policy.forward = forward
    step(skewed_groups(1, 1000))
    groups = skewed_groups(tokens)
    return measured(lambda: step(groups))


def measure_sending(tokens: int) -> tuple[int, float, float]:
    """What Ray does with a batch: it pickles that, and copies its arrays into the object store."""
    from trainer_bridge import collate

    def send() -> list[bytes]:
        buffers: list[pickle.PickleBuffer] = []
        head = pickle.dumps(collate(groups), protocol=5, buffer_callback=buffers.append)
        return [head, b"".join(buffers)]

    groups = skewed_groups(tokens)
    return measured(send)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=13_000_000)
    options = parser.parse_args()
    lengths = [len(episode.rows[0].token_ids) for group in skewed_groups(options.tokens) for episode in group]
    print_machine()
    print(f"{sum(lengths):,} tokens in {len(lengths)} rows: median {np.median(lengths):,.0f}, longest {max(lengths):,}")
    costs: dict[str, float] = {}
    with (
        tempfile.TemporaryDirectory() as name,
        multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool,
    ):
        phases = {
            "save": (measure_saving, (Path(name), options.tokens)),
            "read": (measure_reading, (Path(name),)),
            SENDING: (measure_sending, (options.tokens,)),
            **{title: (measure_training, (settings, options.tokens)) for title, settings in TRAINERS.items()},
        }
        for title, phase in phases.items():
            gained, seconds, stall = pool.apply(*phase)
            per_token = costs[title] = gained / sum(lengths)
            print(
                f"{title}: {per_token:.1f} bytes a token, {seconds:.1f} s, longest stall {1000 * stall:.0f} ms",
                flush=True,
            )
        size = sum(path.stat().st_size for path in Path(name, "run/trajectories").iterdir())
    print(f"the part takes {size / sum(lengths):.1f} bytes a token on disk")
    print(f"most memory in one process: {max(costs.values()):.1f} bytes a token; target at most {TARGET}")
    for title in TRAINERS:
        print(f"{title}, with the copy in Ray's object store: {costs[title] + costs[SENDING]:.1f} bytes a token")


if __name__ == "__main__":
    main()
