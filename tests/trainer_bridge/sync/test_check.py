"""What the check catches in bfloat16, where a step moves logprobs less than rounding does."""

from contextlib import contextmanager

import numpy as np
import pytest
import torch

from rollout import BlockingClient, Limits, RolloutError, Sampling
from rollout.client.weights.verify import HALF_PRECISION_TOLERANCE
from rollout_weights.checksums import checksums, totals_of
from tests.support.gradients import unclipped, uneven_batch
from tests.support.updates import engine_in_thread, proven
from trainer_bridge import PPOTrainer
from trainer_bridge.sync.audit import Audit

VICTIM = "model.layers.1.self_attn.q_proj.weight"


@contextmanager
def half_precision_run(model, folder, transport, learning_rate=1e-6):
    trainer = PPOTrainer(unclipped(model, learning_rate=learning_rate))
    with (
        engine_in_thread(model, torch.bfloat16) as (url, runner),
        BlockingClient(url, limits=Limits(retries=0, outage_timeout=0)) as client,
        proven(client, trainer, folder, transport, temperature=0.8) as weights,
    ):
        yield client, runner, trainer, weights


def spoil_next_loads(runner, spoil):
    install = runner._install

    def install_and_spoil(model):
        old = runner._model.get_parameter(VICTIM).data
        install(model)
        spoil(model.get_parameter(VICTIM).data, old)

    runner._install = install_and_spoil


def lose(new, old):
    assert not new.equal(old)
    new.copy_(old)


def flip_the_last_bit(new, old):
    new.view(torch.int16)[3, 5] ^= 1


@pytest.mark.parametrize("transport", ["memory", "files"])
@pytest.mark.parametrize("spoil", [lose, flip_the_last_bit])
def test_a_lost_or_damaged_tensor_is_caught_and_never_served(tiny_model, tmp_path, transport, spoil):
    with half_precision_run(tiny_model, tmp_path, transport) as (client, runner, trainer, weights):
        trainer.step(uneven_batch())
        spoil_next_loads(runner, spoil)
        with pytest.raises(RolloutError, match=f"1 of its tensors, such as {VICTIM}, were lost or damaged"):
            weights.publish(1)
        with pytest.raises(RolloutError, match="no engine is healthy"):
            client.generate([50], Sampling(max_tokens=1))


@pytest.mark.parametrize("resumed", [False, True])
def test_a_tensor_that_is_never_loaded_is_caught_in_the_proof_though_logprobs_pass(tiny_model, tmp_path, resumed):
    trainer = PPOTrainer(unclipped(tiny_model, learning_rate=1e-4))
    if resumed:
        trainer.step(uneven_batch())
    with engine_in_thread(tiny_model, torch.bfloat16) as (url, runner), BlockingClient(url) as client:
        spoil_next_loads(runner, lambda new, old: new.copy_(old))
        with pytest.raises(RolloutError, match=f"{VICTIM} kept its old values"):
            proven(client, trainer, tmp_path, "memory", tolerance=0.24).__enter__()


@pytest.mark.parametrize("seed", range(3))
def test_a_gap_three_times_the_calibrated_one_is_caught(tiny_model, tmp_path, seed):
    with half_precision_run(tiny_model, tmp_path, "memory") as (_, _, trainer, weights):
        gap, logprobs, generator = weights._calibration.gap, trainer.logprobs, np.random.default_rng(seed)
        assert 3 * gap < HALF_PRECISION_TOLERANCE, "or the fixed tolerance would catch it"
        # With the rounding that is already there, a mean absolute difference of at most three times the gap.
        spread = gap * np.sqrt((3**2 - 1) * np.pi / 2)
        trainer.logprobs = lambda ids, heat: logprobs(ids, heat) + generator.normal(0, spread, len(ids) - 1)
        with pytest.raises(RolloutError, match=r"by only [\d.]+ when its weights were proven"):
            weights.publish(1)


def test_200_sound_updates_raise_no_alarm(tiny_model, tmp_path, caplog):
    with half_precision_run(tiny_model, tmp_path, "memory", learning_rate=1e-4) as (client, _, trainer, weights):
        for version in range(1, 201):
            trainer.step(uneven_batch(version, groups=1))
            assert not weights.publish(version).left_out
        assert client.counters.engine_faults == 0 and not caplog.records


def test_checksums_that_cover_few_tensors_vouch_for_nothing():
    def vouches(held_count):
        audit = Audit()
        for seed in range(2):
            torch.manual_seed(seed)
            sent = {f"layers.{layer}.weight": totals_of(torch.randn(8), torch.float32) for layer in range(10)}
            held = {name: ["float32", f"{own['float32']:x}"] for name, own in list(sent.items())[:held_count]}
            audit.check(0, sent, [{"totals": held}])
        return audit.vouches

    assert vouches(10) and not vouches(5) and not Audit().vouches


def test_an_engine_that_loses_a_tensor_exempts_it_for_no_other():
    versions = [{name: {"float32": 100 * seed + len(name)} for name in ("a.weight", "bb.weight")} for seed in (1, 2)]

    def check(engine, sent, **stale):
        held = {name: ["float32", f"{stale.get(name[0], own['float32']):x}"] for name, own in sent.items()}
        audit.check(engine, sent, [{"totals": held}])

    audit = Audit()
    check(0, versions[0], a=7)
    for sent in versions:
        check(1, sent)
    with pytest.raises(RolloutError, match=r"such as a\.weight"):
        check(0, versions[1], a=7)


def test_checksums_follow_tensors_that_workers_join_shard_and_copy():
    def version(seed, lost=None):
        torch.manual_seed(seed)
        names = ["attn.q", "attn.k", "attn.v", "attn.o", *(f"experts.{n}.{own}" for n in range(5) for own in "ab")]
        sent = {f"layers.{layer}.{name}": torch.randn(8, 8).bfloat16() for layer in range(2) for name in names}
        sent |= {"norm": torch.randn(8), "layers.0.bias": torch.zeros(8), "layers.1.bias": torch.full([8], seed // 2.0)}
        totals = {name: totals_of(tensor, torch.bfloat16) for name, tensor in sent.items()}
        sent |= {lost: torch.zeros(8, 8).bfloat16()} if lost else {}
        answers = []
        for rank in range(2):
            held = {"final": sent["norm"].bfloat16(), "second_bias": sent["layers.1.bias"], "cache": torch.ones(4)}
            for layer in range(2):
                own = [sent[f"layers.{layer}.{name}"] for name in names]
                held[f"{layer}.qkv"] = torch.cat([part.chunk(2)[rank] for part in own[:3]])
                held[f"{layer}.out"] = own[3].chunk(2, 1)[rank]
                held[f"{layer}.w13"] = torch.stack([part.chunk(2)[rank] for part in own[4:]])
            described = {name: [str(own.dtype)[6:], f"{checksums(own).total:x}"] for name, own in held.items()}
            answers.append({"totals": described})
        return totals, answers

    audit = Audit()
    for seed in range(3):
        # The last also changes one of two tensors that were alike until then.
        audit.check(0, *version(seed))
    for lost, held in (("attn.k", "qkv"), ("attn.o", "out"), ("experts.3.b", "w13")):
        with pytest.raises(RolloutError, match=f"1 of its tensors, such as 1.{held},"):
            audit.check(0, *version(3, f"layers.1.{lost}"))
