"""A broadcast to engines on two Ray nodes, both on loopback."""

import subprocess
import sys
from pathlib import Path

import pytest

from engine_launcher import EngineSpec, launch
from rollout import BlockingClient
from tests.support.clusters import REPOSITORY, two_nodes
from tests.support.gradients import unclipped, uneven_batch
from tests.support.updates import held_totals, proven, totals_in_bfloat16
from trainer_bridge import PPOTrainer


def broadcast_to_both_nodes(model, folder):
    """The body of a test. It needs a process of its own, because Ray reads its settings only once."""
    # Each engine fills a node.
    spec = EngineSpec(model=model, kind="embedded", replicas=2, cpus=2, gpus=0, threads=1, dtype="bfloat16")
    trainer = PPOTrainer(unclipped(model, learning_rate=1e-6))
    with (
        launch(spec, log_dir=folder) as engines,
        BlockingClient(engines) as client,
        proven(client, trainer, Path(folder), "broadcast") as weights,
    ):
        trainer.step(uneven_batch())
        assert not weights.publish(1).left_out and len(weights._route._relays) == 2
        tensors = dict(trainer.named_weights())
        assert 0 < weights.metrics["broadcast_bytes"] < 0.05 * 2 * sum(own.numel() for own in tensors.values())
        assert [totals_in_bfloat16(tensors).items() <= held.items() for held in held_totals(client)] == [True, True]


@pytest.mark.faults
def test_a_delta_reaches_a_relay_on_each_node(tiny_model, tmp_path_factory):
    script = f"import sys, {__name__} as tests; tests.broadcast_to_both_nodes(*sys.argv[1:])"
    command = [sys.executable, "-c", script, tiny_model, tmp_path_factory.mktemp("run")]
    with two_nodes(tmp_path_factory.mktemp("home")) as environment:
        result = subprocess.run(command, env=environment, cwd=REPOSITORY, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
