"""A transport that uses no files gets the same pausing, checking and recovery as folders do."""

import pytest

from rollout import Client, Limits, RolloutError
from rollout.client.core import core_of
from rollout.client.replica import Status
from rollout.client.weights.transport import WeightTransport
from rollout.errors import EngineError
from tests.support.fake_engine import check_for, until


class Direct(WeightTransport):
    """Sets the logprob that fake engines give."""

    can_resend = False

    def __init__(self, fakes, logprob, unreachable=()):
        self.fakes, self.logprob, self.unreachable, self.calls = fakes, logprob, unreachable, []

    async def open(self):
        self.calls.append("open")

    async def prepare(self, replicas):
        self.calls.append(("prepare", [fake.paused.is_set() for fake in self.fakes]))
        return {replica: EngineError("no route") for replica in replicas if replica.index in self.unreachable}

    async def send(self, replica, version):
        fake = self.fakes[replica.index]
        self.calls.append(("send", replica.index, fake.paused.is_set()))
        fake.logprob, fake.label = self.logprob, str(version)
        fake._cache.clear()

    async def close(self):
        self.calls.append("close")


@pytest.fixture
async def fakes(new_fake):
    return [await new_fake(), await new_fake()]


@pytest.fixture
async def client(fakes):
    async with Client([fake.url for fake in fakes], limits=Limits(backoff=0)) as client:
        yield client


async def update(client, transport, version, expected):
    return await core_of(client).update_weights(transport, version, check_for(expected), 1.0, None)


async def test_it_prepares_while_engines_generate_sends_while_they_pause_and_is_closed_once_replaced(fakes, client):
    first, second = Direct(fakes, -1.0), Direct(fakes, -2.0)
    assert (await update(client, first, 1, -1.0)).verified
    assert first.calls[:2] == ["open", ("prepare", [False, False])]
    assert sorted(first.calls[2:]) == [("send", 0, True), ("send", 1, True)]
    await update(client, second, 2, -2.0)
    assert first.calls[4:] == ["close"] and "close" not in second.calls
    out = await client.generate([5])
    assert (set(out.logprobs), set(out.versions)) == ({-2.0}, {2})
    await client.__aexit__()
    assert second.calls.count("close") == 1


async def test_one_that_delivers_other_weights_is_caught_and_closed(fakes, client):
    wrong = Direct(fakes, -3.0)
    with pytest.raises(RolloutError, match="differ from the trainer's"):
        await update(client, wrong, 1, -1.0)
    assert wrong.calls[-1] == "close"
    states = [replica.state for replica in core_of(client).pool.replicas]
    assert {(state.status, state.unverified) for state in states} == {(Status.QUARANTINED, True)}


@pytest.mark.parametrize("can_resend", [False, True])
async def test_a_replica_that_it_missed_is_sent_to_again_or_waits_for_the_next_update(fakes, client, can_resend):
    core, transport = core_of(client), Direct(fakes, -1.0, unreachable=[1])
    transport.can_resend = can_resend
    (reason,) = (await core.update_weights(transport, 1, None, 1.0, None)).left_out
    assert "no route" in reason
    transport.unreachable, missed = (), core.pool.replicas[1]
    if can_resend:
        await until(lambda: missed.is_serving)
    else:
        await until(lambda: "only an update" in core.health.recovery_errors.get(missed, ""))
        await update(client, Direct(fakes, -1.0), 2, -1.0)
    assert missed.is_serving and fakes[1].label == str(client.version)
