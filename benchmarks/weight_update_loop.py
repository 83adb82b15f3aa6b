"""The measured process of `weight_update`. Without a transport's name, it uses the internals of 5daf1d8.

For each line on its input, it changes every weight, makes an update of that kind, and prints the seconds.
A "transfer" is an update without the check: from the trainer's tensors until the engine has resumed.
"""

import itertools
import os
import sys
import tempfile
import time
from contextlib import ExitStack, closing
from pathlib import Path

import torch

import rollout
from engine_launcher import EngineSpec, launch
from trainer_bridge import PPOTrainer, TrainerSpec

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# vLLM spins for a second after its last call, which would take a core from the other checkout.
SETTLING_SECONDS = 1.5


def current_updates(client, trainer, folder, name):
    from rollout.client.core import core_of
    from trainer_bridge.sync.weight_sync import WeightSync

    weights = WeightSync(client, trainer, folder, 1.0, None, name)

    def transfer(version):
        with weights._route.transport() as transport:
            return client._thread.wait(core_of(client).update_weights(transport, version, None, 1.0, None))

    return weights, transfer


def first_release_updates(client, trainer, folder):
    from trainer_bridge.weight_sync import WeightSync

    weights = WeightSync(client, trainer, folder, 1.0, None)

    def transfer(version):
        with weights._new_export() as export:
            trainer.save_weights(export)
            return client.load_weights(export, version)

    return weights, transfer


def main(checkout: str, python: str, *transport: str) -> None:
    assert Path(rollout.__file__).is_relative_to(checkout), f"{checkout} is no checkout of rollout"
    # Ray prints to the standard output too.
    results = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        spec = EngineSpec(model=MODEL, kind="vllm", python=python, dtype="float32", gpus=0, max_model_len=512)
        client = stack.enter_context(rollout.BlockingClient(stack.enter_context(launch(spec, log_dir=folder))))
        trainer = PPOTrainer(TrainerSpec(model=MODEL, dtype="float32", gpus=0))
        weights, transfer = (current_updates if transport else first_release_updates)(
            client, trainer, folder, *transport
        )
        stack.enter_context(closing(weights)).prove(0)
        for version, line in zip(itertools.count(1), sys.stdin):
            with torch.no_grad():
                for weight in trainer.policy.model.parameters():
                    weight.mul_(1.001)
            time.sleep(SETTLING_SECONDS)
            start = time.perf_counter()
            update = transfer(version) if line.strip() == "transfer" else weights.publish(version)
            print(time.perf_counter() - start, file=results, flush=True)
            assert not update.left_out


if __name__ == "__main__":
    main(*sys.argv[1:])
