"""Peak memory of each of the trainer's workers, against a single worker's, on a CPU.

It counts all that a worker's resident memory gains from before it joins the others: through loading, the start-up
proof of the weight transport, two steps, a checked update of the embedded engine and a checkpoint, and then while it
resumes. The shared memory with its part of the update counts too. Every worker's microbatches are as large as the
single one's.
"""

import argparse
import tempfile
from contextlib import closing
from pathlib import Path
from unittest import mock

import numpy as np

from benchmarks.report import print_machine
from benchmarks.step_memory import resident
from engine_launcher import EngineSpec, launch, ray_cluster
from rollout import BlockingClient, Completion, Row, Trajectory
from rollout.fleet import Fleet
from rollout.records import VersionSpan
from trainer_bridge import Batch, RayTrainer, TrainerSpec, collate
from trainer_bridge.ppo import ray_trainer
from trainer_bridge.spec import WeightTransportName
from trainer_bridge.sync.weight_sync import WeightSync

GROUPS, GROUP_SIZE, PROMPT, REPLY = 4, 4, 16, 48
TARGET = 0.4


class _Worker(ray_trainer._Worker):
    def start(self, *arguments: object) -> None:
        self._before = resident("VmRSS")
        self.peak()
        super().start(*arguments)

    def peak(self) -> int:
        """The most that it has had above its starting memory, since the last call."""
        gained = resident("VmHWM") - self._before
        Path("/proc/self/clear_refs").write_text("5")
        return gained


def random_batch() -> Batch:
    rng = np.random.default_rng(0)

    def episode(task: int, sample: int) -> Trajectory:
        prompt, reply = (rng.integers(0, 300, length, np.int32) for length in (PROMPT, REPLY))
        completion = Completion(reply, np.full(REPLY, -10, np.float32), "", "stop", (VersionSpan(0, 0, REPLY),))
        return Trajectory(
            str(task), sample, 0, {"prompt": "q"}, (Row.from_turn(prompt, completion, 1.0),), rng.random()
        )

    return collate([[episode(task, sample) for sample in range(GROUP_SIZE)] for task in range(GROUPS)])


def measure(spec: TrainerSpec, engines: Fleet, transport: WeightTransportName) -> dict[str, list[int]]:
    """Each worker's peak in each phase."""
    import ray

    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(ray_trainer, "_Worker", _Worker),
        RayTrainer(spec) as trainer,
        BlockingClient(engines) as client,
        closing(WeightSync(client, trainer, Path(folder), 1.0, None, transport)) as weights,
    ):
        phases = {
            "loading": lambda: trainer._on_workers(lambda _: None),
            "proof": lambda: weights.prove(0),
            "steps": lambda: [trainer.step(random_batch()) for _ in range(2)],
            "update": lambda: weights.publish(1),
            "checkpoint": lambda: trainer.save_checkpoint(Path(folder, "checkpoint")),
            "resuming": lambda: trainer.load_checkpoint(Path(folder, "checkpoint")),
        }
        peaks = {}
        for name, phase in phases.items():
            phase()
            peaks[name] = ray.get([worker.peak.remote() for worker in trainer._workers])
            print(f"{spec.workers} x {name}: {', '.join(f'{own / 2**20:,.0f}' for own in peaks[name])} MiB", flush=True)
        return peaks


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--workers", type=int, nargs="+", default=[1, 4], help="the first count is the baseline")
    parser.add_argument("--micro-batch-tokens", type=int, default=256)
    parser.add_argument("--transport", choices=["memory", "broadcast", "files"], default="memory")
    options = parser.parse_args()
    print_machine()
    settings = {"model": options.model, "gpus": 0, "threads": 1, "micro_batch_tokens": options.micro_batch_tokens}
    engine = EngineSpec(model=options.model, kind="embedded", gpus=0, threads=1)
    with ray_cluster(cpus=max(options.workers) + 1, gpus=0), launch(engine) as engines:
        specs = [TrainerSpec(workers=workers, **settings) for workers in options.workers]
        runs = [measure(spec, engines, options.transport) for spec in specs]
    largest = [max(max(peaks[name]) for name in peaks if name != "resuming") for peaks in runs]
    for workers, peak in zip(options.workers, largest, strict=True):
        print(f"{workers} x loading to checkpoint: {peak / 2**20:,.0f} MiB, {peak / largest[0]:.3f} of the first")
    print(f"target: 4 workers at most {TARGET} of one")


if __name__ == "__main__":
    main()
