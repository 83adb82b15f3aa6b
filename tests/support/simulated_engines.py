"""Simulated engines behind real HTTP: fixed slots, a fixed time per token, and faults on request.

Their model is a table of logits, whose row depends on a token's position and on the prompt's first token. So
every logprob can be checked, and a token that is lost, repeated or from other weights shows.

    python -m tests.support.simulated_engines MODEL ENGINES SLOTS SECONDS_PER_TOKEN [batches]
"""

import asyncio
import contextlib
import json
import resource
import sys
import time
from collections import deque
from pathlib import Path

import msgspec
import numpy as np
from aiohttp import web
from safetensors.numpy import load_file
from tokenizers import Tokenizer
from uvloop import new_event_loop

ROWS, VOCAB_SIZE = 61, 384
LINES = {"Content-Type": "application/x-ndjson"}
CORRUPTIONS = {
    "not_json": lambda line: line[:40] + b"\x00" + line[40:],
    "short_logprobs": lambda line: line.replace(b'"logprobs":"', b'"logprobs":"AAAAAAAAAAAAAAAA'),
    "bad_ids": lambda line: line.replace(b'"token_ids":"', b'"token_ids":"////////////////'),
    "no_tokens": lambda line: line.replace(b"packed_logprobs", b"other"),
    "bad_spans": lambda line: line.replace(b'"start":0', b'"start":1'),
}
REPLY_FAULTS = ("reset", "http_500", "http_503", "cut", *CORRUPTIONS)
UPDATE_FAULTS = ("update_breaks", "update_ignored", "update_hangs")


def logits_of(version):
    return np.random.default_rng(version).normal(0, 2, (ROWS, VOCAB_SIZE)).astype(np.float32)


def distributions(logits, temperature=1.0):
    scaled = logits.astype(np.float64) / temperature
    return scaled - np.log(np.exp(scaled).sum(1, keepdims=True))


def logprobs_of(table, token_ids):
    """Of every token, in one sequence or in each row of a batch."""
    ids = np.asarray(token_ids)
    return table[(ids[..., :1] + np.arange(ids.shape[-1])) % ROWS, ids].astype(np.float32)


async def forever():
    await asyncio.Event().wait()


class SimulatedEngine:
    def __init__(self, model, slots=64, seconds_per_token=0.0, batches=False):
        self.reply_faults = deque()
        self.update_faults = deque()
        self.struck = []
        self.frozen = self.babbles = self.dead = False
        self.generated = 0
        self.requests = []
        self.keeps_requests = False
        self.slowness = 1
        self.batches = batches
        self.context_length = 2**16
        self._model = str(model)
        self._tokenizer = Tokenizer.from_file(f"{model}/tokenizer.json")
        self._slots = asyncio.Semaphore(slots)
        self._seconds_per_token = seconds_per_token
        self._unpaused = asyncio.Event()
        self._unpaused.set()
        self._live = {}
        self._started = {}
        self.forget_weights()

    @property
    def load(self):
        return len(self._live)

    def forget_weights(self):
        self._logits, self._tables, self.label = logits_of(0), {}, "default"

    async def start(self, port=0):
        application = web.Application(client_max_size=2**26)
        application.router.add_post("/inference/v1/rollout", self._generate)
        application.router.add_post("/inference/v1/rollout/batch", self._generate_batch)
        application.router.add_route("*", "/{path:.*}", self._control)
        self._runner = web.AppRunner(application, handler_cancellation=True, shutdown_timeout=0.01, access_log=None)
        await self._runner.setup()
        self._site = web.TCPSite(self._runner, "127.0.0.1", port, backlog=4096)
        await self._site.start()
        self.url = f"http://127.0.0.1:{self._runner.addresses[0][1]}"
        return self

    async def kill(self):
        if not self.dead:
            self.dead = True
            await self._site.stop()
            for connection in self._runner.server.connections:
                if connection.transport:
                    connection.transport.abort()
            await self._runner.cleanup()

    def _table(self, temperature):
        if temperature not in self._tables:
            table = distributions(self._logits, temperature)
            self._tables[temperature] = table, (np.exp(table).cumsum(1) + np.arange(ROWS)[:, None]).ravel()
        return self._tables[temperature]

    async def _generate(self, request):
        response = web.StreamResponse(headers=LINES)
        return await self._answer(request, msgspec.json.decode(await request.read()), response)

    async def _generate_batch(self, request):
        bodies = [
            group | sample | {"sampling_params": group["sampling_params"] | {"seed": sample["seed"]}}
            for group in msgspec.json.decode(await request.read())["groups"]
            for sample in group["samples"]
        ]
        response = web.StreamResponse(headers=LINES)
        with contextlib.suppress(ConnectionError):
            await response.prepare(request)
            await asyncio.gather(*(self._answer(request, body, response) for body in bodies))
        return response

    async def _answer(self, request, body, response):
        if self.keeps_requests:
            self.requests.append(body)
        fault = self.reply_faults.popleft() if self.reply_faults else "not_json" if self.babbles else None
        if fault and not self.babbles:
            self.struck.append(fault)
        if fault in ("http_500", "http_503"):
            if not response.prepared:
                return web.Response(status=int(fault[-3:]))
            error = {"request_id": body["request_id"], "error": {"code": int(fault[-3:])}}
            return await response.write(msgspec.json.encode(error) + b"\n")
        with contextlib.suppress(ConnectionError):
            async with contextlib.aclosing(self._lines(body)) as lines:
                async for line, is_last in lines:
                    if self.frozen:
                        await forever()
                    if is_last and fault:
                        line = CORRUPTIONS[fault](line) if fault in CORRUPTIONS else line[: len(line) // 2]
                    if is_last and fault == "reset":
                        request.transport.abort()
                    elif is_last and not response.prepared:
                        return web.Response(body=line, content_type="application/json")
                    else:
                        await response.prepare(request)
                        await response.write(line + b"\n")
        return response

    async def _lines(self, body):
        parameters, prompt, key = body["sampling_params"], body["token_ids"], body["request_id"]
        budget, random = parameters["max_tokens"], np.random.default_rng(parameters["seed"])
        sent, start, label, pace = 0, None, self.label, self._seconds_per_token * self.slowness

        def line(end, finish_reason):
            nonlocal sent
            rows = (prompt[0] + len(prompt) + np.arange(sent, end)) % ROWS
            ids = (np.searchsorted(cumulative, rows + random.random(len(rows))) - rows * VOCAB_SIZE).clip(
                0, VOCAB_SIZE - 1
            )
            packed = {"token_ids": ids.astype("<i4").tobytes(), "logprobs": table[rows, ids].astype("<f4").tobytes()}
            spans = [{"version": label, "start": 0, "end": len(ids)}]
            choice = {"finish_reason": finish_reason, "text": "", "weight_versions": spans, "packed_logprobs": packed}
            self.generated += len(ids)
            sent = end
            return msgspec.json.encode({"request_id": key, "choices": [choice]}), finish_reason is not None

        table, cumulative = self._table(parameters["temperature"])
        aborted = self._live[key] = asyncio.get_running_loop().create_future()
        slot = asyncio.ensure_future(self._take_slot())
        try:
            await asyncio.wait([slot, aborted], return_when=asyncio.FIRST_COMPLETED)
            if not aborted.done():
                start = self._started[key] = time.monotonic()
                (table, cumulative), label = self._table(parameters["temperature"]), self.label
            while not aborted.done():
                end = min(budget, sent + body.get("flush_tokens", budget))
                await asyncio.wait([aborted], timeout=start + end * pace - time.monotonic())
                if not aborted.done():
                    yield line(end, "length" if end == budget else None)
                    if end == budget:
                        return
            reached = int((aborted.result() - start) / pace) if start and pace else 0
            yield line(min(max(sent, reached), budget - 1), "abort")
        finally:
            del self._live[key]
            self._started.pop(key, None)
            if not slot.cancel():
                self._slots.release()

    async def _take_slot(self):
        await self._unpaused.wait()
        await self._slots.acquire()

    def _abort(self, keys):
        for key in keys:
            if key in self._live and not self._live[key].done():
                self._live[key].set_result(time.monotonic())

    async def _control(self, request):
        body = json.loads(await request.read() or "null")
        # As in a real engine, the front end outlives a frozen scheduler.
        if self.frozen and request.method == "POST":
            await forever()
        answer = {"success": True}
        match request.path:
            case "/v1/models":
                answer = {"data": [{"id": self._model, "max_model_len": self.context_length}]}
            case "/inference/v1/rollout":
                features = ["flush", "score", *["batch"] * self.batches]
                answer = {"protocol": 1, "encodings": ["packed"], "features": features}
            case "/weight_info":
                answer = {"weight_version": self.label}
            case "/metrics":
                running = 0 if self.frozen else sum(time.monotonic() - start for start in self._started.values())
                return web.Response(
                    text=f"sim:generation_tokens_total {0 if self.frozen else self.generated + running}"
                )
            case "/tokenize":
                answer = {"tokens": self._tokenizer.encode(body["prompt"], add_special_tokens=False).ids}
            case "/inference/v1/rollout/score":
                scores = logprobs_of(self._table(1.0)[0], body["token_ids"])[1:].tobytes()
                answer = {"logprobs": scores, "top_token_ids": b"", "top_logprobs": b""}
            case "/inference/v1/abort_requests":
                self._abort(key.removeprefix("generate-tokens-") for key in body["request_ids"])
            case "/pause":
                self._unpaused.clear()
                self._abort(self._live)
            case "/resume":
                self._unpaused.set()
            case "/collective_rpc":
                await self._load(body["kwargs"]["weights_path"])
            case "/update_weight_version":
                self.label = body["new_version"]
            case "/reset_prefix_cache" | "/health":
                pass
            case _:
                return web.Response(status=404)
        return web.Response(body=msgspec.json.encode(answer), content_type="application/json")

    async def _load(self, folder):
        if not Path(folder, "model.safetensors").exists():
            raise web.HTTPBadRequest(text="no such folder")
        fault = self.update_faults.popleft() if self.update_faults else None
        if fault:
            self.struck.append(fault)
        logits = load_file(Path(folder, "model.safetensors"))["logits"]
        if fault in ("update_breaks", "update_hangs"):
            logits[::2] = self._logits[::2]
        if fault != "update_ignored":
            self._logits, self._tables = logits, {}
        if fault == "update_hangs":
            await forever()
        if fault == "update_breaks":
            raise web.HTTPInternalServerError(text="the second half was not loaded")


class SimulatedCluster:
    """Owns the engines, and restarts them when it is asked to over HTTP."""

    def __init__(self, model, count, **options):
        self._new_engine = lambda: SimulatedEngine(model, **options)
        self._count = count
        self.retired = []

    async def __aenter__(self):
        self.engines = [await self._new_engine().start() for _ in range(self._count)]
        application = web.Application()
        application.add_routes([web.get("/", self._report), web.post("/restart/{index}", self._restart)])
        application.add_routes([web.post("/slow/{index}/{slowness}", self._slow)])
        self._runner = web.AppRunner(application, access_log=None)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0).start()
        self.url = f"http://127.0.0.1:{self._runner.addresses[0][1]}"
        return self

    async def __aexit__(self, *_):
        await self._runner.cleanup()
        for engine in self.engines:
            await engine.kill()

    async def restart(self, index):
        await self.engines[index].kill()
        self.retired.append(self.engines[index])
        self.engines[index] = await self._new_engine().start()

    async def _restart(self, request):
        await self.restart(int(request.match_info["index"]))
        return await self._report(request)

    async def _slow(self, request):
        self.engines[int(request.match_info["index"])].slowness = float(request.match_info["slowness"])
        return await self._report(request)

    async def _report(self, _):
        urls = [engine.url for engine in self.engines]
        return web.json_response({"urls": urls, "generated": sum(engine.generated for engine in self.engines)})


async def serve(model, count, slots, seconds_per_token, batches=""):
    resource.setrlimit(resource.RLIMIT_NOFILE, [resource.getrlimit(resource.RLIMIT_NOFILE)[1]] * 2)
    options = {"slots": int(slots), "seconds_per_token": float(seconds_per_token), "batches": bool(batches)}
    async with SimulatedCluster(model, int(count), **options) as it:
        print(it.url, flush=True)
        await asyncio.to_thread(sys.stdin.read)


if __name__ == "__main__":
    with asyncio.Runner(loop_factory=new_event_loop) as runner:
        runner.run(serve(*sys.argv[1:]))
