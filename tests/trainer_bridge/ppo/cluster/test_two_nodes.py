"""Workers on two Ray nodes, against one worker. The driver is a process of its own: Ray reads its settings once."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import ray
import torch
from torch.testing import assert_close

from engine_launcher.conformance.models import Reference
from rollout.errors import LaunchError, RolloutError
from tests.support.clusters import REPOSITORY, two_nodes
from tests.support.gradients import adam_means, gradients_of, relative_error, unclipped, uneven_batch
from tests.support.servers import wait_for
from trainer_bridge import PPOTrainer, RayTrainer
from trainer_bridge.ppo.cluster import shipping

pytestmark = pytest.mark.faults
PROBE = [5, 6, 7, 8]


@pytest.fixture(scope="module")
def drive(tmp_path_factory):
    def run(body, *arguments, **variables):
        script = f"import sys, engine_launcher, {__name__} as tests\n"
        script += f"with engine_launcher.ray_cluster(): tests.{body.__name__}(*sys.argv[1:])"
        command = [sys.executable, "-c", script, *arguments]
        result = subprocess.run(command, env=environment | variables, cwd=REPOSITORY, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return result.stderr

    with two_nodes(tmp_path_factory.mktemp("home")) as environment:
        yield run


def copies():
    return list(Path(os.environ["HOME"], "worker").glob("rollout-trainer-*"))


def learn_on_two_nodes(model, other_model, folder):
    shipping.CHUNK_BYTES = 20_000
    one, stamp = PPOTrainer(unclipped(model)), shipping._stamp

    def share_files(shared):
        """The nodes are on one machine, so this makes each file look different to the driver."""
        shipping._stamp = stamp if shared else lambda _: (0, 0)

    def describe(trainer):
        ends = [end.laddr.ip for end in psutil.Process().net_connections() if end.status == psutil.CONN_LISTEN]
        return ray.get_runtime_context().get_node_id(), trainer.spec.model, ends

    share_files(False)
    # A node has two CPUs.
    with RayTrainer(unclipped(model, workers=3, cpus=1, gpus=0)) as three:
        (expected, alone), (found, shared) = (gradients_of(trainer, uneven_batch()) for trainer in (one, three))
        assert relative_error(found, expected) < 1e-4
        assert_close(shared.logprobs, alone.logprobs, atol=1e-4, rtol=0)
        nodes, models, ends = zip(*three._on_workers(describe), strict=True)
        here = ray.get_runtime_context().get_node_id()
        assert nodes[0] == here != nodes[-1] and [own == model for own in models] == [node == here for node in nodes]
        assert all(ends) and all(ip.endswith("127.0.0.1") for own in ends for ip in own)

        three.load_weights(other_model)
        assert three.logprobs(PROBE) == pytest.approx(Reference(other_model)(PROBE), abs=1e-4)
        written, write = [], shipping._write
        shipping._write = lambda *arguments: written.append(arguments[0]) or write(*arguments)
        for is_shared in (False, True):
            share_files(is_shared)
            written.clear()
            for index, (source, target) in enumerate([(three, one), (one, three)]):
                source.step(uneven_batch(index, groups=1))
                source.save_checkpoint(checkpoint := Path(folder, f"{is_shared}-{index}"))
                target.load_checkpoint(checkpoint)
                assert_close(adam_means(target), adam_means(source), atol=0, rtol=0)
                assert target.logprobs(PROBE) == pytest.approx(Reference(checkpoint)(PROBE), abs=1e-4)
            assert bool(written) != is_shared
        wait_for(lambda: not copies())

        def die_midway(trainer):
            for index, _ in enumerate(trainer.named_weights()):
                if index == 3 and torch.distributed.get_rank() == 2:
                    os.kill(os.getpid(), signal.SIGKILL)

        for call in (lambda: three._on_workers(die_midway), lambda: three.save_checkpoint(Path(folder, "late"))):
            with pytest.raises(RolloutError, match="the trainer's process died"):
                call()


def test_workers_on_two_nodes_give_one_workers_gradients_with_or_without_shared_files(
    drive, tiny_model, other_model, tmp_path
):
    assert drive(learn_on_two_nodes, tiny_model, other_model, tmp_path).count("do not see the driver's files") == 1


def be_refused(model):
    refusals = [
        ({"workers": 5, "cpus": 1, "gpus": 0}, "needs 5 CPUs and 0 GPUs, but this Ray node has 2 CPUs"),
        ({"gpus": 1}, "The first worker runs on the driver's node"),
    ]
    for settings, message in refusals:
        with pytest.raises(LaunchError, match=message), RayTrainer(unclipped(model, **settings)):
            pass
    with (
        RayTrainer(unclipped(model, workers=2, cpus=2, gpus=0)) as two,
        pytest.raises(LaunchError, match=r"cannot connect to the others over gloo.*GLOO_SOCKET_IFNAME"),
    ):
        two.logprobs(PROBE)


def test_workers_that_do_not_fit_or_cannot_connect_are_refused(drive, tiny_model):
    drive(be_refused, tiny_model, GLOO_SOCKET_IFNAME="absent0")
