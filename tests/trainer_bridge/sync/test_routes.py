"""Which route is taken, on an engine that is given by URL."""

import gc
import weakref

import pytest
import torch

from rollout import BlockingClient, Limits, RolloutError
from rollout_weights import memory
from rollout_weights.snapshot import Snapshot
from tests.support.gradients import unclipped, uneven_batch
from tests.support.updates import engine_in_thread, proven
from trainer_bridge import PPOTrainer, Schedule
from trainer_bridge.sync.memory import MemoryRoute

TOKENS = list(range(50, 90))


@pytest.fixture
def engine(tiny_model):
    with engine_in_thread(tiny_model) as (url, _), BlockingClient(url) as client:
        yield client


class SavesOnly:
    def __init__(self, trainer):
        self.step, self.logprobs = trainer.step, trainer.logprobs
        self._trainer = trainer

    def save_weights(self, folder):
        self._trainer.save_weights(folder)

    def load_weights(self, folder):
        self._trainer.load_weights(folder)


class NamesItsWeights(SavesOnly):
    def named_weights(self):
        return self._trainer.named_weights()


class SavesInItsOwnWay(PPOTrainer):
    def save_weights(self, folder):
        super().save_weights(folder)


@pytest.mark.parametrize(
    ("build", "transport", "warning"),
    [
        (PPOTrainer, "memory", None),
        (lambda spec: NamesItsWeights(PPOTrainer(spec)), "memory", None),
        (lambda spec: SavesOnly(PPOTrainer(spec)), "files", "has no named_weights"),
        (SavesInItsOwnWay, "files", "has no named_weights"),
    ],
    ids=["built_in", "own", "saves_only", "subclass"],
)
def test_auto_takes_the_fastest_route_and_says_when_that_is_files(
    engine, tiny_model, tmp_path, caplog, build, transport, warning
):
    trainer = build(unclipped(tiny_model, learning_rate=0.01))
    before = trainer.logprobs(TOKENS)
    with proven(engine, trainer, tmp_path, "auto", 1e-3) as weights:
        assert trainer.logprobs(TOKENS) == before
        trainer.step(uneven_batch())
        assert weights.publish(1).verified and weights.transport == transport
        assert bool(list(tmp_path.iterdir())) == (transport == "files")
    assert engine.score(TOKENS).logprobs == pytest.approx(trainer.logprobs(TOKENS), abs=1e-3)
    assert (warning in caplog.text) if warning else not caplog.records


def test_an_engine_out_of_reach_of_the_memory_gets_files_only_from_auto(
    engine, tiny_model, tmp_path, caplog, monkeypatch
):
    # As on another machine, where the process id means something else.
    path_of = memory._path_of
    monkeypatch.setattr(memory, "_path_of", lambda handle: path_of(handle | {"descriptor": 10**6}))
    trainer = PPOTrainer(unclipped(tiny_model))
    for name, reason in (("memory", "out of reach"), ("broadcast", "engines that launch")):
        with pytest.raises(RolloutError, match=f'"{name}" does not work here.*{reason}'):
            proven(engine, trainer, tmp_path, name).__enter__()
    with proven(engine, trainer, tmp_path, "auto") as weights:
        assert weights.transport == "files" and engine.counters.engine_faults == 0
    assert "travel as files" in caplog.text and "out of reach" in caplog.text


def test_auto_leaves_a_route_whose_weights_have_no_effect(tiny_model, tmp_path, caplog):
    with engine_in_thread(tiny_model) as (url, runner), BlockingClient(url) as client:
        runner._load_tensors = list
        trainer = PPOTrainer(unclipped(tiny_model))
        with proven(client, trainer, tmp_path, "auto", 1e-3) as weights:
            assert weights.transport == "files" and "differ from the trainer's" in caplog.text
        assert client.score(TOKENS).logprobs == pytest.approx(trainer.logprobs(TOKENS), abs=1e-3)


@pytest.mark.skipif(torch.cuda.is_available(), reason="it needs a GPU that does not work")
@pytest.mark.parametrize(("free", "reason"), [(10**6, "that training has left"), (10**10, "not supported")])
def test_a_gpu_that_is_full_or_fails_gives_way_to_host_memory(
    engine, tiny_model, tmp_path, caplog, monkeypatch, free, reason
):
    def fail():
        raise RuntimeError("CUDA error: operation not supported")

    monkeypatch.setattr(torch.cuda, "_lazy_init", fail)
    monkeypatch.setattr(MemoryRoute, "_belongs_on_gpus", lambda *_: True)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (free, free))
    with proven(engine, PPOTrainer(unclipped(tiny_model)), tmp_path, "memory") as weights:
        assert weights.publish(1).verified
    assert "through host memory" in caplog.text and reason in caplog.text


@pytest.mark.parametrize("transport", ["memory", "files"])
def test_an_update_outlasts_a_load_that_fails_once(tiny_model, tmp_path, transport):
    trainer = PPOTrainer(unclipped(tiny_model))
    with (
        engine_in_thread(tiny_model) as (url, runner),
        BlockingClient(url, limits=Limits(outage_timeout=20)) as client,
        proven(client, trainer, tmp_path, transport) as weights,
    ):

        def fail_once(model):
            del runner._install
            raise RuntimeError("out of memory")

        runner._install = fail_once
        assert not weights.publish(1).left_out and client.counters.engine_faults == 1


def test_a_proof_that_is_interrupted_leaves_no_noise(tiny_model, tmp_path):
    trainer = PPOTrainer(unclipped(tiny_model))
    logprobs = trainer.logprobs

    def fail_on_probes(token_ids, temperature):
        if len(token_ids) > 100:
            raise MemoryError
        return logprobs(token_ids, temperature)

    trainer.logprobs = fail_on_probes
    with engine_in_thread(tiny_model) as (url, _):
        with BlockingClient(url) as client, pytest.raises(MemoryError):
            proven(client, trainer, tmp_path, "auto").__enter__()
        with BlockingClient(url) as client:
            assert client.score(TOKENS).logprobs == pytest.approx(logprobs(TOKENS), abs=1e-3)


@pytest.mark.parametrize("as_on_gpus", [False, True])
def test_the_client_keeps_the_last_version_and_not_the_trainer(engine, tiny_model, tmp_path, as_on_gpus):
    trainer = PPOTrainer(unclipped(tiny_model))
    with proven(engine, trainer, tmp_path, "memory") as weights:
        route, expected = weights._route, {name: own.clone() for name, own in trainer.named_weights()}
        route._is_on_gpus = as_on_gpus
    reference = weakref.ref(trainer)
    del trainer, weights
    gc.collect()
    assert reference() is None
    kept = dict(Snapshot(route.deliver([None])[None], route.stamp))
    assert kept.keys() == expected.keys() and all(own.equal(expected[name]) for name, own in kept.items())
    engine.load_weights(tiny_model, 1)
    assert not route._kept


def test_an_adapter_travels_only_as_files(engine, tiny_model, tmp_path, caplog):
    trainer = PPOTrainer(unclipped(tiny_model, lora_rank=4))
    with pytest.raises(RolloutError, match="LoRA adapter only as files"):
        proven(engine, trainer, tmp_path, "memory").__enter__()
    with proven(engine, trainer, tmp_path, "auto") as weights:
        assert weights.transport == "files" and not caplog.records


def test_a_trainer_whose_tensors_change_is_refused_by_name(engine, tiny_model, tmp_path):
    trainer = NamesItsWeights(PPOTrainer(unclipped(tiny_model)))
    with proven(engine, trainer, tmp_path, "memory") as weights:
        tensors = dict(trainer.named_weights()) | {"model.norm.weight": torch.ones(3)}
        trainer.named_weights = tensors.items
        with pytest.raises(RolloutError, match=r"model\.norm\.weight is missing, or has another shape"):
            weights.publish(1)
        assert len(engine.score(TOKENS).logprobs)


def test_an_unknown_transport_is_refused_with_the_choices():
    with pytest.raises(RolloutError, match="auto, memory, broadcast, files, not 'nccl'"):
        Schedule(steps=1, weight_transport="nccl")
