import base64
import json
from pathlib import Path

import numpy as np
import pytest

from rollout.dialects.compact import parse_reply
from rollout.errors import ReplyError

RECORDED = Path(__file__).parent / "replies" / "vllm-0.32.0"
VOCAB_SIZE = 128
IDS, LOGPROBS = [5, 6, 7], [-0.5, -1.25, 0.0]
NAN, INF = float("nan"), float("inf")


def packed(ids=IDS, logprobs=LOGPROBS):
    arrays = {"token_ids": np.array(ids, "<i4"), "logprobs": np.array(logprobs, "<f4")}
    return {"packed_logprobs": {name: base64.b64encode(array).decode() for name, array in arrays.items()}}


def pairs(ids=IDS, logprobs=LOGPROBS):
    return {"compact_logprobs": [list(pair) for pair in zip(logprobs, ids, strict=True)]}


def standard(ids=IDS, logprobs=LOGPROBS):
    return {"token_ids": list(ids), "logprobs": {"content": [{"logprob": logprob} for logprob in logprobs]}}


def parse(**fields):
    return parse_reply(json.dumps({"choices": [{"finish_reason": "stop", **fields}]}).encode(), VOCAB_SIZE)


@pytest.mark.parametrize("fields", [packed(), pairs(), standard(), packed() | pairs() | standard()])
def test_every_form_gives_the_same_writable_arrays(fields):
    reply = parse(**fields)
    assert (reply.token_ids.dtype, reply.logprobs.dtype) == (np.int32, np.float32)
    assert (reply.token_ids.tolist(), reply.logprobs.tolist()) == (IDS, LOGPROBS)
    assert reply.token_ids.flags.writeable and reply.logprobs.flags.writeable
    assert not reply.fell_back


@pytest.mark.parametrize(
    "compact",
    [
        None,
        "pairs",
        [],
        7,
        {"num_positions": 3, "num_slots": 1},
        [[-0.5], [-1.25, 6], [0.0, 7]],
        [[-0.5, 5, None], [-1.25, 6, None], [0.0, 7, None]],
        [[5, -0.5], [6, -1.25], [7, 0.0]],
        [["-0.5", "5"], [-1.25, 6], [0.0, 7]],
        [[None, 5], [-1.25, 6], [0.0, 7]],
        [None, None, None],
        [[NAN, 5], [-1.25, 6], [0.0, 7]],
        [[-0.5, -1], [-1.25, 6], [0.0, 7]],
    ],
)
def test_malformed_pairs_fall_back_or_name_the_field(compact):
    reply = parse(compact_logprobs=compact, **standard())
    assert reply.fell_back
    assert (reply.token_ids.tolist(), reply.logprobs.tolist()) == (IDS, LOGPROBS)
    with pytest.raises(ReplyError, match="compact_logprobs"):
        parse(compact_logprobs=compact, token_ids=IDS)


@pytest.mark.parametrize("form", [packed, pairs, standard])
@pytest.mark.parametrize("logprob", [NAN, INF, -INF, 0.5, -9999.0, -1e30])
def test_a_bad_logprob_is_refused_with_its_position(form, logprob):
    with pytest.raises(ReplyError, match=r"\[1\]"):
        parse(**form(logprobs=[-0.5, logprob, -0.5]))


@pytest.mark.parametrize("form", [pairs, standard])
@pytest.mark.parametrize("logprob", [None, "-0.5", False, 1e-60, -(10**400)], ids=lambda value: str(value)[:8])
def test_a_logprob_that_only_json_can_carry_is_refused(form, logprob):
    with pytest.raises(ReplyError, match=r"\[1\]"):
        parse(**form(logprobs=[-0.5, logprob, -0.5]))


@pytest.mark.parametrize("form", [pairs, standard])
@pytest.mark.parametrize("token_id", [-1, 6.5, 6.0, True, [6, 7], "6", None, VOCAB_SIZE, 2**32 + 6, 10**30])
def test_a_bad_id_is_refused_with_its_position(form, token_id):
    with pytest.raises(ReplyError, match=r"\[1\]"):
        parse(**form(ids=[5, token_id, 7]))


def test_a_placeholder_id_names_the_flags_that_cause_it():
    with pytest.raises(ReplyError, match="async-scheduling"):
        parse(**packed(ids=[5, -1, 7]))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (standard(logprobs=[-0.5] * 5), "unequal lengths, 3 and 5"),
        (standard(logprobs=[-0.5] * 2), "unequal lengths, 3 and 2"),
        (packed(logprobs=[-0.5] * 2), "unequal lengths"),
        (pairs() | {"token_ids": [5, 6]}, "unequal lengths"),
        (pairs() | standard(ids=[5, 7, 7]), "disagree at position 1"),
        (pairs(ids=[5, 6, 8]) | packed(), "disagree at position 2"),
        (pairs() | standard(logprobs=[-0.5, -1.0, 0.0]), "logprobs of .* disagree at position 1"),
        ({"token_ids": [5], "logprobs": {"content": [{"logprob": -1, "token_id": 6}]}}, "disagree at position 0"),
        ({"token_ids": IDS, "logprobs": None}, "logprobs.content is missing"),
        (pairs() | {"weight_versions": [{"version": "1", "start": 0, "end": 2}]}, "ends at position 2"),
        (pairs() | {"weight_versions": [{"version": "1", "start": 1, "end": 3}]}, "from position 0"),
        (pairs() | {"finish_reason": "error"}, "finish_reason"),
    ],
)
def test_a_reply_that_contradicts_itself_is_refused(fields, message):
    with pytest.raises(ReplyError, match=message):
        parse(**fields)


@pytest.mark.parametrize("body", [b"", b"<html>", b"[]", b'{"choices":[]}', b"\xff\xfe\x00", b"[" * 100_000])
def test_a_body_that_is_no_reply_is_refused(body):
    with pytest.raises(ReplyError):
        parse_reply(body, VOCAB_SIZE)


@pytest.mark.parametrize("fields", [{"token_ids": [], "logprobs": None}, standard([], []), packed([], [])])
def test_an_abort_may_have_no_tokens(fields):
    assert len(parse(**fields, finish_reason="abort").token_ids) == 0


def recorded_bodies(path):
    if path.suffix == ".json":
        return [path.read_bytes()]
    return [line[6:] for line in path.read_bytes().splitlines() if line.startswith(b"data: {")]


REFUSED = {
    "generate_no_logprobs": "logprobs.content is missing",
    "completions_length": "logprobs.content is missing",
    "error_too_long": "maximum model length",
    "error_out_of_vocabulary": "out of vocabulary",
}


@pytest.mark.parametrize("request_line", (RECORDED / "requests.jsonl").read_text().splitlines(), ids=lambda s: s[10:35])
def test_recorded_vllm_replies(request_line):
    name = json.loads(request_line)["name"]
    (path,) = RECORDED.glob(f"{name}.*")
    bodies = recorded_bodies(path)
    if path.suffix == ".sse":
        # Its spans cover the whole stream, so the last event is no reply by itself.
        with pytest.raises(ReplyError, match="weight_versions ends"):
            parse_reply(bodies.pop(), 49152)
    assert bodies
    for body in bodies:
        if name in REFUSED:
            with pytest.raises(ReplyError, match=REFUSED[name]):
                parse_reply(body, 49152)
            continue
        (choice,) = json.loads(body)["choices"]
        reply = parse_reply(body, 49152)
        assert reply.token_ids.tolist() == choice["token_ids"]
        assert reply.logprobs.tolist() == [entry["logprob"] for entry in choice["logprobs"]["content"]]
        assert (reply.text, reply.finish_reason) == (choice.get("text"), choice["finish_reason"])
        assert [span.version for span in reply.label_spans] == [s["version"] for s in choice["weight_versions"] or ()]
