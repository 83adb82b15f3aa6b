import os
import signal

import pytest
import torch

from engine_launcher.conformance.models import Reference, build_model, build_tokenizer
from rollout import BlockingClient, Client, Limits
from rollout.errors import warn_once
from tests.support.fake_engine import FakeEngine
from tests.support.servers import engine_process


def pytest_configure():
    # A shell's background job ignores SIGINT, and so would every command that a test sends Ctrl-C to.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # Tests run in several processes, and torch is several times slower when its threads spin on a busy core.
    torch.set_num_threads(1)
    os.environ["OMP_WAIT_POLICY"] = "PASSIVE"
    # vLLM then starts one process fewer, as it does on one GPU, and does not spend a minute compiling its sampler.
    os.environ |= {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "TORCHDYNAMO_DISABLE": "1"}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Keeps the tests that share started engines or a cluster in one process, so that those start once."""
    # The longest go first, so that the processes end together.
    items.sort(key=lambda item: not item.get_closest_marker("vllm"))
    for item in items:
        shared = item._fixtureinfo.name2fixturedefs
        is_shared = any(shared[name][-1].scope != "function" for name in ("engines", "cluster") if name in shared)
        if is_shared and not item.get_closest_marker("xdist_group"):
            kind = item.callspec.params.get("engines", "") if hasattr(item, "callspec") else ""
            item.add_marker(pytest.mark.xdist_group(f"{item.parent.name}-{kind}"))


@pytest.fixture(autouse=True)
def _unheard_warnings():
    warn_once.cache_clear()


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
def shared_engine(tiny_model, tmp_path_factory):
    with engine_process(tiny_model, tmp_path_factory.mktemp("logs") / "engine.log") as url:
        yield url


@pytest.fixture
def embedded_url(shared_engine, tiny_model):
    """A real engine with the tiny model's weights at version 0, whichever tests have used it before."""
    with BlockingClient(shared_engine, engine="embedded") as client:
        client.load_weights(tiny_model, 0)
    return shared_engine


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
