"""Mutated replies against a plain reference parser, which shares no code with the real one."""

import base64
import contextlib
import json
import struct

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from rollout import RolloutError
from rollout.dialects.compact import parse_reply
from tests.rollout.dialects.test_replies import VOCAB_SIZE, packed, pairs, standard

seeded = settings(derandomize=True, max_examples=1500, deadline=None, database=None)


def read_packed(choice):
    ids, logprobs = (base64.b64decode(choice["packed_logprobs"][name]) for name in ("token_ids", "logprobs"))
    return [n for (n,) in struct.iter_unpack("<i", ids)], [x for (x,) in struct.iter_unpack("<f", logprobs)]


def read_pairs(choice):
    assert type(choice["compact_logprobs"]) is list
    assert all(type(pair) is list and len(pair) == 2 for pair in choice["compact_logprobs"])
    return [pair[1] for pair in choice["compact_logprobs"]], [pair[0] for pair in choice["compact_logprobs"]]


def read_standard(choice):
    ids = choice["token_ids"]
    if ids == [] and choice["finish_reason"] == "abort":
        return [], []
    entries = choice["logprobs"]["content"]
    assert all(entry.get("token_id", token_id) == token_id for entry, token_id in zip(entries, ids, strict=True))
    return ids, [entry["logprob"] for entry in entries]


def reference_parse(body):
    """The first valid form, or None if there is none or the ids of the reply disagree."""
    (choice,) = json.loads(body.decode(errors="replace"))["choices"]
    forms = []
    for read in (read_packed, read_pairs, read_standard):
        with contextlib.suppress(AssertionError, LookupError, TypeError, ValueError, AttributeError, struct.error):
            ids, logprobs = read(choice)
            assert len(ids) == len(logprobs) and (ids or not choice.get("token_ids"))
            assert all(type(token_id) is int and 0 <= token_id < VOCAB_SIZE for token_id in ids)
            assert all(type(logprob) in (int, float) and -9999 < logprob <= 0 for logprob in logprobs)
            forms.append((ids, np.array(logprobs, np.float32).tolist()))
    all_ids = [ids for ids, _ in forms] + ([] if choice.get("token_ids") is None else [choice["token_ids"]])
    return forms[0] if forms and all(ids == all_ids[0] for ids in all_ids) else None


def standard_with_ids(ids, logprobs):
    content = [{"token_id": i, "logprob": logprob} for i, logprob in zip(ids, logprobs, strict=True)]
    return {"token_ids": list(ids), "logprobs": {"content": content}}


tokens = st.lists(st.tuples(st.integers(0, VOCAB_SIZE - 1), st.floats(-50, 0, width=32)), min_size=1, max_size=5).map(
    lambda both: tuple(map(list, zip(*both, strict=True)))
)
scalars = st.one_of(
    st.sampled_from(
        [None, True, False, -1, 0, 3, VOCAB_SIZE, 2**31, 2**64, 0.5, 3.0, -0.25, -9999.0, "", "3", "AAAAAA=="]
    ),
    st.floats(),
    st.integers(),
    st.text(max_size=4),
)
values = st.recursive(
    scalars, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=2)
)


@st.composite
def documents(draw):
    ids, logprobs = draw(tokens)
    choice = {"finish_reason": draw(st.sampled_from(["stop", "length", "abort"])), "text": "é"}
    for form in draw(st.lists(st.sampled_from([packed, pairs, standard, standard_with_ids]), min_size=1, max_size=3)):
        choice |= form(ids, logprobs)
    if draw(st.booleans()):
        choice["weight_versions"] = [{"version": "3", "start": 0, "end": len(ids)}]
    return {"choices": [choice]}


def places(node):
    for key in range(len(node)) if isinstance(node, list) else node if isinstance(node, dict) else ():
        yield from places(node[key])
        yield node, key


def mutate(data, document):
    container, key = data.draw(st.sampled_from(list(places(document)) or [(document, "choices")]))
    change = data.draw(st.sampled_from(["replace", "delete", "nest", "reverse", "repeat"]))
    if change == "replace" or not container:
        container[key] = data.draw(values)
    elif change == "delete":
        del container[key]
    elif change == "nest":
        container[key] = [container[key]]
    elif isinstance(container[key], list | str):
        container[key] = container[key][::-1] if change == "reverse" else container[key] + container[key][:1]


def assert_refused_or_as_the_reference(body):
    try:
        reply = parse_reply(body, VOCAB_SIZE)
    except RolloutError:
        return
    assert (reply.token_ids.tolist(), reply.logprobs.tolist()) == reference_parse(body)


@settings(seeded, max_examples=300)
@given(documents())
def test_valid_replies_are_accepted(document):
    body = json.dumps(document).encode()
    reply = parse_reply(body, VOCAB_SIZE)
    assert (reply.token_ids.tolist(), reply.logprobs.tolist()) == reference_parse(body)


@seeded
@given(documents(), st.integers(1, 3), st.data())
def test_mutated_structure(document, count, data):
    for _ in range(count):
        mutate(data, document)
    assert_refused_or_as_the_reference(json.dumps(document).encode())


@seeded
@given(documents(), st.data())
def test_mutated_bytes(document, data):
    body = json.dumps(document).encode()
    start = data.draw(st.sampled_from(range(len(body))))
    end = start + data.draw(st.sampled_from([0, 1, 1, 2, len(body)]))
    inserted = data.draw(st.binary(max_size=2) | st.sampled_from([bytes([c]) for c in b'-.019eE[]{},"=/']))
    assert_refused_or_as_the_reference(body[:start] + inserted + body[end:])


@seeded
@given(tokens, st.sampled_from([packed, pairs]), st.data())
def test_every_malformed_compact_field_falls_back(sampled, form, data):
    compact = form(*sampled)
    mutate(data, compact)
    alone = json.dumps({"choices": [compact]}).encode()
    if not compact or reference_parse(alone) is not None:
        compact = {next(iter(form(*sampled))): "malformed"}
    body = json.dumps({"choices": [{"finish_reason": "stop", **compact, **standard(*sampled)}]}).encode()
    reply = parse_reply(body, VOCAB_SIZE)
    assert reply.fell_back
    assert (reply.token_ids.tolist(), reply.logprobs.tolist()) == sampled
