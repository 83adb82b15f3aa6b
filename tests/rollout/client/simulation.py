"""What the tests on simulated engines share."""

import numpy as np

from rollout import Client, Limits
from rollout.client.core import core_of
from tests.support.fake_engine import until
from tests.support.simulated_engines import distributions, logits_of, logprobs_of
from tests.support.simulated_run import SimulatedFleet, check_for, write_weights

PROMPT = [10, 11]
QUICK = {"backoff": 0.001, "stall_timeout": 1.0}


def connect(cluster, restarts=True, limits=None, **options):
    urls = [engine.url for engine in cluster.engines]
    return Client(SimulatedFleet(cluster.url, urls) if restarts else urls, limits=Limits(**limits or QUICK), **options)


async def update(client, tmp_path, version, temperature=1.0):
    folder = write_weights(tmp_path / str(version), logits_of(version))
    return await client.load_weights(folder, version, check=check_for(version, temperature), temperature=temperature)


def assert_right(out, length):
    assert len(out.token_ids) == length
    for version, start, end in out.version_spans:
        expected = logprobs_of(distributions(logits_of(version)), [*PROMPT, *out.token_ids])[len(PROMPT) :]
        np.testing.assert_allclose(out.logprobs[start:end], expected[start:end], atol=1e-6)


async def all_serving(client):
    await until(lambda: not any(engine.state.fault for engine in core_of(client).pool.replicas))
