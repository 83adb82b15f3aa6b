import asyncio
import gzip
import json
import subprocess
import sys
import threading

import numpy as np
import pytest
from aiohttp import web

from engine_launcher.conformance.models import CONTEXT, END, VOCAB_SIZE
from rollout import Client, Limits, RolloutError, Sampling
from rollout.client.core import core_of
from rollout.client.generation import Generation
from tests.support.fake_engine import TOKEN, hang, reply, until

PROMPT = [10, 11]


def flushed(*lines, piece_bytes=None):
    async def answer(request, body):
        response = web.StreamResponse(headers={"Content-Type": "application/x-ndjson"})
        await response.prepare(request)
        data = b"".join(
            x if isinstance(x, bytes) else json.dumps(x, ensure_ascii=False).encode() + b"\n" for x in lines
        )
        for start in range(0, len(data), piece_bytes or len(data)):
            await response.write(data[start : start + (piece_bytes or len(data))])
        return response

    return answer


def reset_connection(request, body):
    request.transport.abort()
    return web.Response()


def test_importing_the_client_loads_no_heavy_library():
    script = "import sys, rollout; print([m for m in ('torch', 'ray', 'transformers', 'pyarrow') if m in sys.modules])"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"


async def test_opening_only_reads(fake, client):
    assert fake.calls == []


async def test_every_sampling_field_is_sent_with_neutral_defaults(fake, client):
    await client.generate(PROMPT)
    (request,) = fake.requests
    assert (request["token_ids"], request["encoding"], request["output_mode"]) == (PROMPT, "packed", "text")
    expected = {"logprobs": 0, "n": 1, "temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0, "min_tokens": 0}
    expected |= {"repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0, "ignore_eos": False}
    assert expected.items() <= request["sampling_params"].items()


async def test_a_server_without_the_compact_route_gets_the_stock_one_and_may_still_send_pairs(new_fake):
    fake = await new_fake(compact=False)
    async with Client(fake.url + "/v1/", api_key="secret") as client:
        out = await client.generate(PROMPT)
    assert (fake.route, fake.headers["Authorization"]) == ("/inference/v1/generate", "Bearer secret")
    assert out.token_ids.tolist() == [TOKEN] * 3


async def test_seeds_can_be_switched_off(fake):
    async with Client(fake.url, send_seeds=False) as client:
        await client.generate(PROMPT, Sampling(seed=3))
    assert fake.requests[0]["sampling_params"]["seed"] is None


async def test_the_engines_text_is_used_even_when_empty(fake, client):
    fake.script.append(reply([TOKEN], text=""))
    assert (await client.generate(PROMPT)).text == ""
    assert client.counters.local_decodes == 0


async def test_missing_text_is_decoded_off_the_loop_without_the_end_token(fake, client, tokenizer, monkeypatch):
    threads, decode = [], Generation.with_local_text
    monkeypatch.setattr(
        Generation, "with_local_text", lambda *args: threads.append(threading.current_thread()) or decode(*args)
    )
    ids = [*tokenizer.encode("one two"), VOCAB_SIZE - 1, END]
    fake.script.append(reply(ids, text=None))
    out = await client.generate(PROMPT)
    assert (out.text, out.token_ids.tolist()) == ("one two", ids)
    assert threads and threading.main_thread() not in threads


async def test_local_text_leaves_out_the_stop_string_and_keeps_its_tokens(fake, tokenizer):
    ids = tokenizer.encode(" three four one")
    fake.script.append(reply(ids, stop_reason="ur on"))
    async with Client(fake.url, text="local") as client:
        out = await client.generate(PROMPT, Sampling(stop=("ur on",)))
    assert (out.text, out.token_ids.tolist(), fake.requests[0]["output_mode"]) == (" three fo", ids, "tokens")


async def test_a_fallback_is_counted_and_not_retried(fake, client):
    fake.script.append(reply([], compact_logprobs={}, token_ids=[5], logprobs={"content": [{"logprob": -2}]}))
    assert (await client.generate(PROMPT)).logprobs.tolist() == [-2]
    assert (client.counters.compact_fallbacks, len(fake.requests)) == (1, 1)


async def test_an_invalid_reply_is_retried_then_named_with_engine_field_and_position(fake, client):
    fake.default = reply([5, VOCAB_SIZE])
    with pytest.raises(RolloutError, match=rf"{fake.url}, after 3 tries: compact_logprobs\[1\]"):
        await client.generate(PROMPT)
    assert len({request["request_id"] for request in fake.requests}) == len(fake.requests) == 3


@pytest.mark.parametrize(
    "fault",
    [
        lambda *_: web.Response(status=500),
        lambda *_: web.Response(status=503),
        lambda *_: web.Response(status=429),
        lambda *_: web.Response(text='{"choices":[{"compa'),
        reset_connection,
        reply([5], logprob=float("nan")),
        reply([], "stop"),
        reply([5, END], None),
        reply([], "abort"),
        reply([5] * 9),
    ],
)
async def test_a_passing_fault_is_retried(fake, client, fault):
    fake.script.append(fault)
    assert (await client.generate(PROMPT, Sampling(max_tokens=8))).token_ids.tolist() == [TOKEN] * 3
    assert client.counters.retries == 1


@pytest.mark.parametrize("status", [400, 401, 403, 404, 413])
async def test_a_refusal_is_never_repeated(fake, client, status):
    fake.default = lambda *_: web.json_response({"error": {"message": "the reason"}}, status=status)
    with pytest.raises(RolloutError, match=f"{fake.url}.*{status}: the reason"):
        await client.generate(PROMPT)
    assert len(fake.requests) == 1


async def test_backoff_grows_and_is_jittered(fake, monkeypatch):
    delays, sleep = [], asyncio.sleep
    monkeypatch.setattr("rollout.client.pool.MAX_FAILURES_IN_A_ROW", 9)
    fake.default = lambda *_: web.Response(status=500)
    async with Client(fake.url, limits=Limits(retries=3, backoff=1)) as client:
        monkeypatch.setattr(asyncio, "sleep", lambda seconds: (seconds and delays.append(seconds)) or sleep(0))
        with pytest.raises(RolloutError):
            await client.generate(PROMPT)
    assert [ceiling / 2 < delay < ceiling for delay, ceiling in zip(delays, [1, 2, 4], strict=True)] == [True] * 3


@pytest.mark.parametrize("answer", [lambda *_: web.Response(status=404), lambda *_: reply([], "abort")])
async def test_an_engine_that_turns_every_request_away_leaves_the_rotation(new_fake, answer):
    broken, working = await new_fake(), await new_fake()
    broken.default = answer
    async with Client([broken.url, working.url], limits=Limits(backoff=0)) as client:
        for _ in range(20):
            await client.generate(PROMPT)
    assert client.counters.engine_faults == 1 and client.counters.retries <= 3


async def test_a_retry_goes_to_another_engine(new_fake):
    broken, working = await new_fake(), await new_fake()
    broken.default = reset_connection
    async with Client([broken.url, working.url], limits=Limits(retries=1, backoff=0)) as client:
        outs = await asyncio.gather(*(client.generate(PROMPT) for _ in range(8)))
    assert broken.requests and len(working.requests) == len(outs)


async def test_an_abort_continues_with_the_remaining_budget_and_a_new_seed(fake, client, tokenizer):
    ids = tokenizer.encode("one é two")
    cut = len(tokenizer.encode("one ")) + 1
    fake.script += [
        reply(ids[:cut], "abort", -1.0, text="one \ufffd"),
        reply([], "abort"),
        reply(ids[cut:], "length", -2.0, weight_versions=[{"version": "4", "start": 0, "end": len(ids) - cut}]),
    ]
    out = await client.generate(PROMPT, Sampling(max_tokens=len(ids), seed=1))
    first, _, last = fake.requests
    assert (last["token_ids"], last["sampling_params"]["max_tokens"]) == (PROMPT + ids[:cut], len(ids) - cut)
    assert last["sampling_params"]["seed"] != first["sampling_params"]["seed"]
    assert (out.token_ids.tolist(), out.text, out.finish_reason) == (ids, "one é two", "length")
    assert out.logprobs.tolist() == [-1] * cut + [-2] * (len(ids) - cut)
    assert out.versions.tolist() == [0] * cut + [4] * (len(ids) - cut)


async def test_a_stop_string_across_a_join_ends_the_completion(fake, client, tokenizer):
    before, completing, after = (tokenizer.encode(text) for text in (" three four", " one", " two five"))
    fake.script += [reply(before, "abort"), reply(completing + after, "length")]
    out = await client.generate(PROMPT, Sampling(stop=("ur on",)))
    assert (out.token_ids.tolist(), out.text, out.finish_reason) == (before + completing, " three fo", "stop")
    assert len(out.logprobs) == len(out.versions) == out.version_spans[-1].end == len(out.token_ids)


async def test_flushed_lines_are_joined_however_long_and_however_split(fake, client):
    fake.script.append(flushed(reply([5], None, text="é" * 10**6), reply([6], text="!"), piece_bytes=65537))
    out = await client.generate(PROMPT)
    assert (out.token_ids.tolist(), out.text) == ([5, 6], "é" * 10**6 + "!")


@pytest.mark.parametrize("ending", [b"", b'{"choices":[{"compact_logprobs":[[-0.5,9]', reply([-1])])
async def test_a_cut_stream_is_continued_from_its_whole_lines(fake, client, ending):
    fake.script.append(flushed(reply([5, 6], None), ending))
    assert (await client.generate(PROMPT)).token_ids.tolist() == [5, 6, TOKEN, TOKEN, TOKEN]
    assert fake.requests[1]["token_ids"] == [*PROMPT, 5, 6]


async def test_large_replies_that_stall_do_not_hold_up_others(fake, client):
    async def stall(request, body):
        response = web.StreamResponse(headers={"Content-Length": str(2**22)})
        await response.prepare(request)
        await hang(request, body)

    fake.script += [*[stall] * 8, reply([5], text="x" * 2**22)]
    stalled = [asyncio.create_task(client.generate(PROMPT)) for _ in range(8)]
    await until(lambda: fake.open_requests == 8)
    assert len((await client.generate(PROMPT)).text) == 2**22
    for call in stalled:
        call.cancel()
    await until(lambda: fake.open_requests == 0)


async def test_the_pool_admits_its_stated_number_of_requests(fake, client):
    fake.default = hang
    calls = [asyncio.create_task(client.generate(PROMPT)) for _ in range(300)]
    await until(lambda: fake.open_requests == 256)
    # The aborts can only arrive if control calls have their own pool.
    calls[0].cancel()
    await until(lambda: fake.aborted_ids and len(fake.requests) == 257)
    assert fake.aborted_ids == ["generate-tokens-" + fake.requests[0]["request_id"]]
    for call in calls:
        call.cancel()
    await until(lambda: fake.open_requests == 0)


async def test_a_reply_that_never_comes_meets_the_deadline_which_queueing_does_not_use_up(fake):
    fake.script += [hang] * 3
    async with Client(fake.url, limits=Limits(requests_per_engine=1, request_timeout=0.5, retries=0)) as client:
        *stuck, queued = await asyncio.gather(*(client.generate(PROMPT) for _ in range(4)), return_exceptions=True)
    assert all("timeout of 0.5 s" in str(error) for error in stuck)
    assert queued.finish_reason == "stop"
    assert len(fake.aborted_ids) == 3


async def test_an_engines_own_length_limit_is_reported(fake, client, caplog):
    fake.script.append(reply([5, 6], "length"))
    await client.generate(PROMPT, Sampling(max_tokens=3))
    assert client.counters.cut_short == 1 and "limit of its own" in caplog.text


async def test_an_abort_too_near_the_context_to_be_continued_keeps_its_tokens(fake, client):
    core_of(client).pool.replicas[0].dialect.longest_prompt = 3
    fake.script.append(reply([5, 6], "abort"))
    out = await client.generate(PROMPT)
    assert (out.token_ids.tolist(), out.finish_reason, len(fake.requests)) == ([5, 6], "length", 1)


async def test_the_budget_ends_with_the_context(fake, client):
    await client.generate([5] * (CONTEXT - 1))
    assert fake.requests[0]["sampling_params"]["max_tokens"] == 1
    with pytest.raises(RolloutError, match=f"{CONTEXT} tokens.*no room"):
        await client.generate([5] * CONTEXT)


async def test_prompts_may_be_ids_text_or_messages(fake, client, tokenizer):
    for prompt in (np.array([5, 6]), "one two", [{"role": "user", "content": "one"}]):
        await client.generate(prompt)
    ids, text, chat = (request["token_ids"] for request in fake.requests)
    assert (ids, tokenizer.decode(text)) == ([5, 6], "one two")
    assert tokenizer.decode(chat) == "<|im_start|>user\none<|im_end|>\n<|im_start|>assistant\n"


@pytest.mark.parametrize("prompt", [[], "", [-1], [VOCAB_SIZE], [1.5], [[1, 2]], [1, [2]], ["a", "b"], None, [True]])
async def test_a_bad_prompt_is_refused_before_it_is_sent(fake, client, prompt):
    with pytest.raises(RolloutError, match="prompt"):
        await client.generate(prompt)
    assert not fake.requests


@pytest.mark.parametrize(
    "settings", [{"max_tokens": 0}, {"temperature": 0.001}, {"temperature": float("nan")}, {"top_p": 0}, {"stop": "x"}]
)
def test_bad_sampling_settings_are_named(settings):
    with pytest.raises(RolloutError, match=next(iter(settings))):
        Sampling(**settings)


async def test_an_unreachable_engine_a_bad_url_and_a_closed_client_are_named(fake):
    await fake.stop()
    with pytest.raises(RolloutError, match=f"cannot use engine {fake.url}"):
        await Client(fake.url).__aenter__()
    with pytest.raises(RolloutError, match="not open"):
        await Client(fake.url).generate(PROMPT)
    with pytest.raises(RolloutError, match="http://"):
        Client("localhost:8000")


@pytest.mark.parametrize("form", ["announced", "compressed", "chunked", "one line"])
async def test_a_reply_over_the_limit_is_refused_without_waiting_for_its_end(fake, form):
    async def huge(request, body):
        if form == "compressed":
            return web.Response(body=gzip.compress(b" " * 10**6), headers={"Content-Encoding": "gzip"})
        headers = {"announced": {"Content-Length": str(10**12)}, "one line": {"Content-Type": "application/x-ndjson"}}
        response = web.StreamResponse(headers=headers.get(form))
        await response.prepare(request)
        await response.write(b"[" * (1 if form == "announced" else 10**6))
        return await hang(request, body)

    fake.script.append(huge)
    async with Client(fake.url, limits=Limits(reply_bytes=10**5)) as client:
        with pytest.raises(RolloutError, match="over 100,000 bytes"):
            await client.generate(PROMPT)
    assert len(fake.requests) == 1


async def test_a_503_is_waited_out_without_blame_or_spent_retries(fake, client, monkeypatch):
    monkeypatch.setattr("rollout.client.retries.MIN_BUSY_WAIT", 0.0001)
    fake.script.extend([lambda *_: web.Response(status=503)] * 8)
    assert len((await client.generate([5])).token_ids) == 3
    assert (len(fake.requests), client.counters.engine_faults) == (9, 0)


async def test_a_503_that_outlasts_any_update_is_a_fault(fake):
    fake.default = lambda *_: web.Response(status=503)
    async with Client(fake.url, limits=Limits(retries=1, backoff=0, control_timeout=0.5)) as client:
        with pytest.raises(RolloutError, match="HTTP 503"):
            await client.generate([5])


async def test_a_whole_queue_that_is_aborted_at_once_is_no_fault(fake, client):
    async def abort_with_the_others(request, body):
        await until(lambda: len(fake.requests) >= 8)
        return reply([], "abort")

    fake.script.extend([abort_with_the_others] * 8)
    await asyncio.gather(*(client.generate([5]) for _ in range(8)))
    assert client.counters.engine_faults == 0


@pytest.mark.parametrize(
    ("compact", "text", "mode"), [(False, "auto", "tokens"), (False, "engine", "text"), (True, "auto", "text")]
)
async def test_text_is_asked_for_where_it_is_cheap_and_used_wherever_it_comes(new_fake, compact, text, mode):
    fake = await new_fake(compact=compact)
    async with Client(fake.url, text=text) as client:
        assert (await client.generate([5])).text == "text"
    assert fake.requests[0]["output_mode"] == mode


async def test_a_request_passes_every_busy_engine_for_one_that_serves(new_fake):
    fakes = [await new_fake() for _ in range(3)]
    fakes[0].default = fakes[1].default = lambda *_: web.Response(status=503)
    async with Client([fake.url for fake in fakes]) as client:
        await client.generate([5])
    assert [len(fake.requests) for fake in fakes] == [1, 1, 1]


async def test_a_request_that_alone_gets_503_does_not_wait_for_ever(fake):
    fake.default = lambda request, body: web.Response(status=503) if body["token_ids"] == [5] else reply([7])
    async with Client(fake.url, limits=Limits(retries=0, control_timeout=0.5)) as client, asyncio.timeout(30):
        call = asyncio.create_task(client.generate([5]))
        while not call.done():
            await client.generate([6])
    assert "HTTP 503" in str(call.exception())
