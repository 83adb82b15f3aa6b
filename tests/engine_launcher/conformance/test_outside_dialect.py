"""Another package registers a dialect, and runs the shipped suite on it."""

import subprocess
import sys

import numpy as np
import pytest

from rollout import Client, RolloutError
from tests.support.fake_engine import reply

DIALECT = """
import json
import numpy as np
from rollout.dialects import Dialect, Reply

class Plain(Dialect):
    route = "/inference/v1/rollout"

    @classmethod
    async def open(cls, link, preferences):
        return cls() if await link.get(cls.route, dict) else None

    def encode(self, request):
        names = "temperature", "top_k", "top_p", "min_p", "stop", "stop_token_ids", "ignore_eos"
        fields = {name: getattr(request.sampling, name) for name in names}
        fields |= {"max_tokens": request.max_tokens, "seed": request.seed}
        return json.dumps({"token_ids": request.token_ids, "sampling_params": fields, "output_mode": "text"}).encode()

    def parse(self, body, width):
        (choice,) = json.loads(body)["choices"]
        logprobs, ids = zip(*choice["compact_logprobs"])
        return Reply(np.array(ids, np.int32), np.array(logprobs, np.float32), choice["text"], choice["finish_reason"])
"""
SUITE = """
import pytest
from engine_launcher.conformance import EngineConformance

class TestPlain(EngineConformance):
    client_options = {"engine": "plain"}

    @pytest.fixture(scope="class")
    @classmethod
    def engines(cls):
        return "URL"
"""


@pytest.fixture
def package(tmp_path, monkeypatch):
    (tmp_path / "plain_dialect.py").write_text(DIALECT)
    metadata = tmp_path / "plain_dialect-1.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: plain-dialect\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text("[rollout.dialects]\nplain = plain_dialect:Plain\nbroken = gone:Gone\n")
    monkeypatch.syspath_prepend(tmp_path)
    return tmp_path


def test_it_passes_the_shipped_suite(package, embedded_url):
    # The suite builds its model from the same seed as the engine's.
    (package / "test_plain.py").write_text(SUITE.replace("URL", embedded_url))
    result = subprocess.run([sys.executable, "-m", "pytest", "-q"], cwd=package, capture_output=True, text=True)
    assert result.returncode == 0 and "18 passed, 8 skipped" in result.stdout, result.stdout


async def test_auto_finds_it_and_checks_what_it_parses(package, fake):
    fake.script.append(reply([5], logprob=0.5))
    async with Client(fake.url, model=fake._model) as client:
        assert (await client.generate([5])).logprobs.tolist() == [-0.5] * 3
        assert client.counters.retries == 1 and "encoding" not in fake.requests[0]
        await client.generate(np.array([5, 6]))
        assert fake.requests[-1]["token_ids"] == [5, 6]
        with pytest.raises(RolloutError, match="cannot score"):
            await client.score([5, 6])


def test_a_misspelt_or_broken_dialect_is_named(package):
    with pytest.raises(RolloutError, match="Did you mean 'plain'"):
        Client("http://127.0.0.1:1", engine="plian")
    with pytest.raises(RolloutError, match="cannot load the dialect 'broken'"):
        Client("http://127.0.0.1:1", engine="broken")
