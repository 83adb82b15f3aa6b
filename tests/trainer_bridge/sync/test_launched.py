"""Memory and broadcast between real processes, some of which are killed."""

import os
import signal
from contextlib import contextmanager
from urllib.parse import urlsplit

import psutil
import pytest
import ray
from safetensors.torch import load_file

from engine_launcher import EngineSpec, launch, ray_cluster
from engine_launcher.conformance.models import build_model
from rollout import BlockingClient, RolloutError, Sampling
from rollout.dialects.vllm import VllmDialect
from rollout_weights.snapshot import Snapshot
from tests.support.gradients import unclipped, uneven_batch
from tests.support.servers import descendants, is_alive, listening_on, wait_for
from tests.support.updates import held_totals, proven, totals_in_bfloat16
from trainer_bridge import RayTrainer

pytestmark = pytest.mark.faults
SAMPLING = Sampling(max_tokens=4, ignore_eos=True)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return build_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def engines(model, tmp_path_factory):
    spec = EngineSpec(model=model, kind="embedded", dtype="bfloat16", gpus=0, threads=1)
    with ray_cluster(cpus=4, gpus=0), launch(spec, log_dir=tmp_path_factory.mktemp("logs")) as engines:
        yield engines


@pytest.fixture(scope="module")
def trainer(engines, model):
    with RayTrainer(unclipped(model, workers=2, learning_rate=1e-6)) as trainer:
        yield trainer


@contextmanager
def running(engines, trainer, folder, transport):
    with BlockingClient(engines) as client, proven(client, trainer, folder, transport) as weights:
        trainer.step(uneven_batch())
        yield client, weights


def export_of(trainer, folder):
    trainer.save_weights(folder / "export")
    return load_file(folder / "export" / "model.safetensors")


def assert_engines_hold(client, exported):
    for held in held_totals(client):
        assert totals_in_bfloat16(exported).items() <= held.items()


def kill_engine(engines):
    listening_on(urlsplit(engines.endpoints()[0].url).port).kill()


def die_at_the_second_bucket(member):
    """Runs in a worker or a relay."""
    member = getattr(member, "_sender", member)
    broadcast, calls = member._group.broadcast, []

    def broadcast_or_die(data, root):
        if calls.append(root) or len(calls) == 2:
            os.kill(os.getpid(), signal.SIGKILL)
        broadcast(data, root)

    member._group.broadcast = broadcast_or_die


def test_a_small_step_sends_few_bytes_and_gives_the_export_bit_for_bit(engines, trainer, tmp_path, caplog):
    with running(engines, trainer, tmp_path, "broadcast") as (client, weights):
        weights.publish(1)
        exported, route = export_of(trainer, tmp_path), weights._route
        assert 0 < weights.metrics["broadcast_bytes"] < 0.05 * 2 * sum(own.numel() for own in exported.values())
        (relay,) = route._relays.values()
        received = dict(Snapshot(ray.get(relay.handles.remote()), route.stamp))
        assert received.keys() == exported.keys() and not caplog.records
        assert all(own.equal(exported[name].to(own.dtype)) for name, own in received.items())
        assert_engines_hold(client, exported)
        ours = [psutil.Process(), *(own for own in descendants() if own.name().startswith("ray::_"))]
        ends = [end for process in ours for end in process.net_connections() if end.status == psutil.CONN_LISTEN]
        assert all(end.laddr.ip.endswith("127.0.0.1") for end in ends)

        # A base that differs costs that one tensor, whole.
        sparse_bytes = weights.metrics["broadcast_bytes"]
        ray.get(relay.__ray_call__.remote(lambda own: own._shares[0].data[1024:1088].add_(1)))
        trainer.step(uneven_batch(1))
        assert not weights.publish(2).left_out and "sent again, whole" in caplog.text
        largest = 2 * max(own.numel() for own in exported.values())
        assert largest < weights.metrics["broadcast_bytes"] < largest + 2 * sparse_bytes
        assert_engines_hold(client, export_of(trainer, tmp_path / "second"))


def test_a_relay_that_dies_in_mid_transfer_is_replaced(engines, trainer, tmp_path):
    with running(engines, trainer, tmp_path, "broadcast") as (client, weights):
        (relay,) = weights._route._relays.values()
        ray.get(relay.__ray_call__.remote(die_at_the_second_bucket))
        assert not weights.publish(1).left_out and client.counters.engine_faults == 0
        assert relay not in weights._route._relays.values()
        assert_engines_hold(client, export_of(trainer, tmp_path))


@pytest.mark.parametrize("transport", ["memory", "broadcast"])
def test_a_killed_engine_gets_the_current_version_even_in_mid_transfer(
    engines, trainer, tmp_path, monkeypatch, transport
):
    with running(engines, trainer, tmp_path, transport) as (client, weights):
        finish_update = VllmDialect.finish_update

        async def die_before_finishing(self, version):
            monkeypatch.undo()
            kill_engine(engines)
            await finish_update(self, version)

        monkeypatch.setattr(VllmDialect, "finish_update", die_before_finishing)
        assert not weights.publish(1).left_out and client.counters.restarts == 1
        exported = export_of(trainer, tmp_path)
        # The trainer moves on, and the restarted engine must not get that.
        trainer.step(uneven_batch(1))
        kill_engine(engines)
        assert set(client.generate([50], SAMPLING).versions) == {1} and client.counters.restarts == 2
        assert_engines_hold(client, exported)


@pytest.mark.parametrize("transport", ["memory", "broadcast"])
def test_an_engine_may_die_before_the_proof_and_after_the_trainer_has_ended(engines, model, tmp_path, transport):
    with BlockingClient(engines) as client:
        with RayTrainer(unclipped(model)) as trainer:
            kill_engine(engines)
            with proven(client, trainer, tmp_path, transport) as weights:
                trainer.step(uneven_batch())
                weights.publish(1)
            exported = export_of(trainer, tmp_path)
        kill_engine(engines)
        assert set(client.generate([50], SAMPLING).versions) == {1} and client.counters.restarts == 2
        assert_engines_hold(client, exported)
    wait_for(lambda: not any(own.name().startswith("ray::_Relay") for own in filter(is_alive, descendants())))


def test_a_worker_that_dies_in_mid_transfer_leaves_the_engines_on_the_version_before(engines, model, tmp_path):
    with (
        RayTrainer(unclipped(model, workers=2, learning_rate=0.01)) as trainer,
        running(engines, trainer, tmp_path, "broadcast") as (client, weights),
    ):
        before = held_totals(client)
        trainer._on_workers(lambda worker: worker._rank and die_at_the_second_bucket(worker))
        with pytest.raises(RolloutError, match="trainer's process died"):
            weights.publish(1)
        (relay,) = weights._route._relays.values()
        assert ray.get(relay.stamp.remote(), timeout=30) is None
        assert set(client.generate([50], SAMPLING).versions) == {0} and held_totals(client) == before
