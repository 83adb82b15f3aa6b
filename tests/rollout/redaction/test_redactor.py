import dataclasses
import json
import tomllib

import pyarrow.parquet as pq
import pytest

from rollout import Client, RolloutError, collect, read_run
from rollout.errors import last_line
from rollout.fleet import Endpoint
from rollout.redaction import keys
from rollout.redaction.redactor import Redactor
from rollout.runs.folder import RunFolder
from tests.support.trajectories import chat, episode

KEY = "sk-example-0123"


@pytest.fixture(autouse=True)
def no_keys_yet(monkeypatch):
    monkeypatch.setattr(keys, "_given", set())


@pytest.mark.parametrize(
    ("name", "value", "is_key"),
    [
        *((name, KEY, True) for name in ("ROLLOUT_API_KEY", "OPENAI_API_KEY", "HF_TOKEN", "AWS_SECRET_ACCESS_KEY")),
        ("ROLLOUT_API_KEY", KEY + "\n", True),
        ("JUDGE_API_KEY", "abcdefghijklmnop", True),
        ("EOS_TOKEN", "<|endoftext|>", False),
        ("API_KEY_FILE", "/etc/keys/judge", False),
        *(("OPENAI_API_KEY", placeholder, False) for placeholder in ("", "EMPTY", "placeholder", "12345678")),
    ],
)
def test_keys_in_the_environment(monkeypatch, name, value, is_key):
    monkeypatch.setenv(name, value)
    assert Redactor().text(f"a {value.strip()} b") == ("a [redacted] b" if is_key else f"a {value} b")


@pytest.mark.parametrize(
    "settings",
    [
        {"agent.reward.api_key": KEY},
        {"judge": {"apiKey": KEY}},
        {"args": ("--fast", "--registry-password", KEY)},
        {"args": ["--fast", f"--access-token={KEY}", "--slow"]},
        {"database": f"postgres://me:{KEY}@db.example/tasks"},
    ],
)
def test_keys_in_settings(settings):
    keys.remember_keys_in(settings)
    assert Redactor(urls=False).text(f"--fast {KEY} --slow") == "--fast [redacted] --slow"


def test_an_engines_keys_are_found_however_they_are_quoted():
    key = 'a/b+"c\\d=é123'
    Endpoint("http://127.0.0.1:1", key, admin_key=f"{key}-admin")
    text = f"{key}-admin {key!r} {json.dumps(key)} a%2Fb%2B%22c%5Cd%3D%C3%A9123"
    assert Redactor().text(text) == "[redacted] '[redacted]' \"[redacted]\" [redacted]"
    assert last_line(f"Traceback\nOSError: {key}") == "OSError: [redacted]"


def test_a_key_that_no_header_can_hold_is_refused_without_showing_it():
    with pytest.raises(RolloutError, match="line break") as refusal:
        Client("http://127.0.0.1:1", api_key=KEY + "\n")
    assert KEY not in str(refusal.value)


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("'https://me:p@ss@example.org/a@b'", "'https://[redacted]@example.org/a@b'"),
        ("https://ghp_0123456789abcdef@example.org", "https://[redacted]@example.org"),
        ("https://example.org/?a=1&api_key=x&b=2", "https://example.org/?a=1&api_key=[redacted]&b=2"),
        ("https://example.org/?X-Amz-Signature=abc end", "https://example.org/?X-Amz-Signature=[redacted] end"),
        ("ssh://git@example.org:22/a", None),
        ("hf://datasets/a/b@main?monkey=1&max_tokens=2", None),
    ],
)
def test_credentials_in_urls_go_from_errors_but_stay_in_data(url, expected):
    assert (Redactor().text(url), Redactor(urls=False).text(url)) == (expected or url, url)


def test_no_file_of_a_run_holds_a_key(tmp_path, caplog):
    settings = {"judge": {"api_key": KEY}, "url": "https://me:pw@example.org"}
    said = chat(f"it is {KEY}", task={"key": KEY})
    said = dataclasses.replace(said, stop_reason=KEY, reward_parts={KEY: 1.0}, tools=[{"name": KEY}])
    with RunFolder(tmp_path, settings, settings) as run:
        run.add_metrics({"step": 1, f"stop/{KEY}": 1})
        run.write_part(1, "train", 1, [[said, episode(sample=1, error=f"OSError: {KEY} at {settings['url']}")]])
    plain = "".join(path.read_text() for path in tmp_path.iterdir() if path.is_file())
    everything = plain + str(pq.read_table(run.trajectories).to_pylist())
    assert KEY not in everything and "me:pw" not in everything
    ((saved, failed),) = read_run(tmp_path)
    assert (saved.task, saved.messages[1]["content"]) == ({"key": "[redacted]"}, "it is [redacted]")
    assert failed.error == "OSError: [redacted] at https://[redacted]@example.org"
    assert tomllib.loads((tmp_path / "config.toml").read_text())["judge"] == {"api_key": "[redacted]"}
    assert "config.toml has [redacted]" in caplog.text and "token ids still spell it" in caplog.text


def test_a_run_resumes_with_a_new_key_even_if_an_earlier_release_saved_the_old_one(tmp_path):
    RunFolder(tmp_path, {}, {"api_key": KEY}).add_metrics({"step": 0})
    assert RunFolder(tmp_path, {}, {"api_key": "sk-another-4567"}).is_resumed
    (tmp_path / "identity.json").write_text(json.dumps({"format": 1, "settings": {"api_key": "sk-earliest-89"}}))
    assert RunFolder(tmp_path, {}, {"api_key": KEY}).is_resumed


async def test_a_sessions_key_is_not_saved(client, tmp_path):
    async def agent(session, task):
        raise OSError(f"--key {session.api_key} failed")

    with RunFolder(tmp_path, {}, {}) as run:
        run.write_part(1, "train", 1, await collect(client, agent, [{}]))
    assert "OSError: --key [redacted] failed" in next(read_run(tmp_path))[0].error
