import signal

import pytest

from engine_launcher.conformance.models import Reference, build_model, build_tokenizer
from rollout import Client, Limits
from tests.support.fake_engine import FakeEngine
from tests.support.servers import engine_process


def pytest_configure():
    # A shell's background job ignores SIGINT, and so would every command that a test sends Ctrl-C to.
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return build_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def other_model(tmp_path_factory):
    return build_model(tmp_path_factory.mktemp("other"), seed=1)


@pytest.fixture(scope="session")
def reference(tiny_model):
    return Reference(tiny_model)


@pytest.fixture(scope="session")
def tokenizer():
    return build_tokenizer()


@pytest.fixture(scope="session")
def embedded_url(tiny_model, tmp_path_factory):
    """A real engine that tests share. One that needs certain weights loads them."""
    with engine_process(tiny_model, tmp_path_factory.mktemp("logs") / "engine.log") as url:
        yield url


@pytest.fixture
async def new_fake(tiny_model):
    engines = []

    async def start(**options):
        engines.append(await FakeEngine(tiny_model, **options).start())
        return engines[-1]

    yield start
    for engine in engines:
        await engine.stop()


@pytest.fixture
async def fake(new_fake):
    return await new_fake()


@pytest.fixture
async def client(fake):
    async with Client(fake.url, limits=Limits(retries=2, backoff=0, outage_timeout=0)) as client:
        yield client
