"""Weights without files on a real SGLang."""

import logging
import os
import re
from pathlib import Path
from typing import ClassVar
from urllib.parse import urlsplit

import pytest
import torch

import rollout_weights
from engine_launcher import EngineSpec, launch, ray_cluster
from engine_launcher.kinds import command_for
from engine_launcher.kinds.base import Command, ReplicaConfig
from engine_launcher.processes.server import start_server
from rollout import BlockingClient, RolloutError, single_turn
from rollout.client.core import core_of
from rollout.dialects.sglang import RECEIVER_ROUTE, SglangDialect
from rollout_weights.checksums import checksums
from rollout_weights.snapshot import Share, Slot
from tests.engine_launcher.weights.test_adapters_and_sleep import PROMPT, SAMPLING, gap
from tests.support.gradients import unclipped, uneven_batch
from tests.support.servers import engine_settings, listening_on
from tests.support.updates import held_totals, proven
from trainer_bridge import PPOTrainer, Schedule, train
from trainer_bridge.sync.routes import ask

pytestmark = pytest.mark.sglang


@pytest.fixture(scope="class")
def engines(request, tiny_model, tmp_path_factory):
    spec = EngineSpec(model=tiny_model, gpus=0, threads=1, **request.cls.settings, **engine_settings("sglang"))
    with ray_cluster(cpus=4, gpus=0), launch(spec, log_dir=tmp_path_factory.mktemp("logs")) as engines:
        yield engines


@pytest.fixture
def client(engines):
    with BlockingClient(engines) as client:
        yield client


@pytest.fixture
def trainer(tiny_model):
    return PPOTrainer(unclipped(tiny_model, learning_rate=0.01))


def replica_of(client):
    (replica,) = core_of(client).pool.replicas
    return replica


def assert_serves(client, trainer, version, folder):
    trainer.save_weights(folder / "export")
    out = client.generate(PROMPT, SAMPLING)
    assert gap(out, folder / "export") < 1e-3 and set(out.versions) == {version}
    return out


def request_to_load(name, tensor):
    """Returns the share too, since its memory ends with it."""
    share = Share([slot := Slot(name, "float32", tensor.shape, 0)], torch.device("cpu"))
    slot.tensor_in(share.data).copy_(tensor)
    share.expected[0] = checksums(tensor).ordered
    share.seal("stamp")
    return {"action": "load", "shares": [share.handle], "stamp": "stamp"}, share


class TestWithThePlugin:
    settings: ClassVar = {"sleeps": True}

    @pytest.mark.parametrize(("transport", "take_turns"), [("memory", False), ("broadcast", False), ("auto", True)])
    def test_three_steps_write_no_weight_file(
        self, client, trainer, tiny_model, tmp_path, monkeypatch, caplog, transport, take_turns
    ):
        caplog.set_level(logging.INFO, "trainer_bridge")
        exports, steps, save_weights = [], [], PPOTrainer.save_weights
        monkeypatch.setattr(PPOTrainer, "save_weights", lambda *own: exports.append(own[1]) or save_weights(*own))
        monkeypatch.setattr(SglangDialect, "load_weights", lambda *_: pytest.fail("it was sent a folder"))
        train(
            client,
            trainer,
            single_turn(lambda task, completion: float(completion.token_ids[0] % 2)),
            [{"prompt": "one"}],
            out=tmp_path / "run",
            schedule=Schedule(
                steps=3, group_size=8, groups_per_step=1, weight_transport=transport, take_turns=take_turns
            ),
            sampling=SAMPLING,
            on_step=steps.append,
        )
        # The last step's checkpoint is the user's, and no engine reads it.
        (checkpoint,) = (tmp_path / "run" / "checkpoints").iterdir()
        assert all(folder.is_relative_to(checkpoint.parent) for folder in exports) and len(exports) <= 1
        assert all(file.is_relative_to(checkpoint) for file in tmp_path.rglob("*.safetensors"))
        assert [step["probe_gap"] < 1e-3 for step in steps if step["step"]] == [True] * 3
        assert gap(assert_serves(client, trainer, 3, tmp_path), tiny_model) > 0.01
        covered, held = re.search(r"Checksums cover (\d+) of an engine's (\d+)", caplog.text).groups()
        assert covered == held

    def test_checksums_catch_a_skipped_update_that_logprobs_cannot_show(
        self, client, tiny_model, tmp_path, monkeypatch
    ):
        trainer, ask_receivers = PPOTrainer(unclipped(tiny_model, learning_rate=1e-7)), SglangDialect.ask_receivers

        def skip_loads(self, request):
            return ask_receivers(self, request | {"action": request["action"].replace("load", "verify")})

        with proven(client, trainer, tmp_path, "memory", 0.01) as weights:
            trainer.step(uneven_batch())
            with monkeypatch.context() as patch, pytest.raises(RolloutError, match="checksums are not the trainer's"):
                patch.setattr(SglangDialect, "ask_receivers", skip_loads)
                weights.publish(1)
            assert not weights.publish(1).left_out
            assert_serves(client, trainer, 1, tmp_path)

    def test_a_failed_request_is_explained_and_the_next_update_works(self, client, trainer, tmp_path):
        replica, wait, before = replica_of(client), client._thread.wait, held_totals(client)
        request, share = request_to_load("model.norm.weight", torch.ones(64))
        share.data[0] += 1
        misshapen, _share = request_to_load("model.norm.weight", torch.ones(3))
        for bad, message in [(request, "was damaged"), (misshapen, "Failed to update"), ({"action": "a|b"}, r"a\|b")]:
            with pytest.raises(RolloutError, match=message):
                wait(ask(replica, bad))
        assert held_totals(client) == before
        with proven(client, trainer, tmp_path, "memory"):
            assert_serves(client, trainer, 0, tmp_path)

    def test_released_weights_are_not_touched(self, client):
        with client.asleep(), pytest.raises(RolloutError, match="it is asleep"):
            client._thread.wait(ask(replica_of(client), {"action": "describe"}))

    def test_the_route_needs_the_admin_key_and_still_serves_other_handlers(self, client):
        link, wait = replica_of(client)._link, client._thread.wait
        with pytest.raises(RolloutError, match="HTTP 401"):
            wait(link.post(RECEIVER_ROUTE, {"handler": "rollout_weights", "payload": {"action": "describe"}}))
        with pytest.raises(RolloutError, match="begin_weight_update"):
            wait(link.post(RECEIVER_ROUTE, {"handler": "another"}, admin=True))

    def test_a_restarted_engine_gets_the_current_version(self, engines, client, trainer, tmp_path):
        with proven(client, trainer, tmp_path, "memory") as weights:
            trainer.step(uneven_batch())
            weights.publish(1)
            listening_on(urlsplit(engines.endpoints()[0].url).port).kill()
            assert_serves(client, trainer, 1, tmp_path)
        assert client.counters.restarts == 1


class TestWithoutThePlugin:
    settings: ClassVar = {"plugin": False}

    def test_auto_falls_back_to_files_with_a_warning(self, client, trainer, tmp_path, caplog):
        with proven(client, trainer, tmp_path, "auto") as weights:
            trainer.step(uneven_batch())
            assert weights.transport == "files" and not weights.publish(1).left_out
            assert_serves(client, trainer, 1, tmp_path)
        (warning,) = [record for record in caplog.records if "travel as files" in record.message]
        assert warning.levelno == logging.WARNING and "no weight receiver" in warning.message

    @pytest.mark.parametrize("transport", ["memory", "broadcast"])
    def test_a_transport_that_is_named_does_not(self, client, trainer, tmp_path, transport):
        with pytest.raises(RolloutError, match="no weight receiver"), proven(client, trainer, tmp_path, transport):
            pass


@pytest.fixture
def url_with_two_workers(tiny_model, tmp_path):
    """A server that the user runs, since launch() gives a CPU one worker."""
    spec = EngineSpec(model=tiny_model, gpus=0, threads=1, dtype="float32", **engine_settings("sglang"))
    environment = os.environ | {"PYTHONPATH": str(Path(rollout_weights.__file__).parents[1])}
    replica = ReplicaConfig(spec, 0, tiny_model, None, "key", environment, scratch=str(tmp_path))

    def command(port):
        arguments, variables = command_for(replica, port)
        # Without cores named for each worker, it wants a NUMA node for each.
        core = min(os.sched_getaffinity(0))
        variables = {**variables, "SGLANG_CPU_OMP_THREADS_BIND": f"{core}|{core}"}
        # It uses Gloo only if it finds no NCCL, which comes with torch.
        variables["SGLANG_NCCL_SO_PATH"] = str(tmp_path / "missing.so")
        return Command([*arguments, "--tp-size", "2", "--disable-custom-all-reduce"], variables)

    server = start_server(command, environment, tmp_path / "engine.log", spec.start_timeout)
    yield f"http://127.0.0.1:{server.port}"
    server.stop()


class TestWithTwoWorkers:
    def test_each_loads_its_shard_and_answers(self, url_with_two_workers, trainer, tmp_path):
        with BlockingClient(url_with_two_workers, admin_key="key") as client:
            with proven(client, trainer, tmp_path, "memory") as weights:
                trainer.step(uneven_batch())
                assert not weights.publish(1).left_out and weights._audit.vouches
                assert_serves(client, trainer, 1, tmp_path)
            first, second = client._thread.wait(ask(replica_of(client), {"action": "describe"}))
        assert first["totals"].keys() == second["totals"].keys() and first["totals"] != second["totals"]
