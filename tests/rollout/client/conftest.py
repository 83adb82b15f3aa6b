import pytest

from tests.support.simulated_engines import SimulatedCluster


@pytest.fixture
async def cluster(tiny_model, request):
    options = {"count": 2, "seconds_per_token": 0.001, **getattr(request, "param", {})}
    async with SimulatedCluster(tiny_model, **options) as cluster:
        for engine in cluster.engines:
            engine.keeps_requests = True
        yield cluster
