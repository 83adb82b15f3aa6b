"""Checked updates of more engines than the trainer looks at itself."""

import asyncio

import pytest

from rollout.client.weights.fleet_check import TRAINER_CHECKS
from tests.rollout.client.simulation import connect
from tests.support.fake_engine import until
from tests.support.simulated_engines import SimulatedEngine, logits_of
from tests.support.simulated_run import check_for, write_weights

pytestmark = pytest.mark.parametrize("cluster", [{"count": 12}], indirect=True)


async def checked_update(cluster, tmp_path, temperature=1.0, seconds=0.0, send_seeds=False):
    calls = []

    async def check(token_ids):
        calls.append(token_ids)
        await asyncio.sleep(seconds)
        return check_for(1, temperature)(token_ids)

    async with connect(cluster, restarts=False, limits={"stall_timeout": 60}, send_seeds=send_seeds) as client:
        folder = write_weights(tmp_path / "1", logits_of(1))
        return await client.load_weights(folder, 1, check=check, temperature=temperature), len(calls)


def load_after(engine, wait):
    load = engine._load

    async def late(folder):
        await wait()
        await load(folder)

    engine._load = late


@pytest.mark.parametrize("temperature", [1.0, 0.5])
@pytest.mark.parametrize(("send_seeds", "expected"), [(True, 1), (False, TRAINER_CHECKS)])
async def test_the_trainers_share_does_not_grow_with_the_fleet(cluster, tmp_path, temperature, send_seeds, expected):
    update, calls = await checked_update(cluster, tmp_path, temperature, send_seeds=send_seeds)
    assert (update.left_out, calls) == ((), expected) and update.probe_gap < 1e-5


async def test_waiting_for_the_trainer_is_no_slowness_of_an_engine(cluster, tmp_path, monkeypatch):
    monkeypatch.setattr("rollout.client.weights.update.STRAGGLER_SECONDS", 0.01)
    monkeypatch.setattr("rollout.client.replica.Replica.can_score", False)
    update, calls = await checked_update(cluster, tmp_path, seconds=0.2)
    assert (update.left_out, calls) == ((), 12)


@pytest.mark.parametrize(
    ("fault", "temperature"),
    [("old weights", 1.0), ("old weights", 0.5), ("old cache", 1.0), ("old cache", 0.5), ("raw logprobs", 0.5)],
)
async def test_a_faulty_engine_is_found_though_it_comes_after_the_trainers_checks(
    cluster, tmp_path, tiny_model, fault, temperature
):
    *healthy, faulty = cluster.engines
    load_after(faulty, lambda: until(lambda: all(len(engine.requests) > 1 for engine in healthy)))
    if fault == "old weights":
        faulty.update_faults.append("update_ignored")
    elif fault == "old cache":
        # It scores with the new weights, and samples with the old.
        faulty._lines = lambda body: old_sampler(body)
        old = SimulatedEngine(tiny_model)

        def old_sampler(body):
            old.label = faulty.label
            return old._lines(body)
    else:
        faulty._table = lambda _, table=faulty._table: table(1.0)
    update, calls = await checked_update(cluster, tmp_path, temperature)
    (reason,) = update.left_out
    assert faulty.url in reason and "differ from the trainer's" in reason and calls == TRAINER_CHECKS + 1
