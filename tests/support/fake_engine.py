"""A scriptable HTTP engine, for faults and timing. Claims about real engines are tested on those."""

import asyncio
import inspect
import json
from collections import deque
from pathlib import Path

from aiohttp import web

from engine_launcher.conformance.models import CONTEXT

TOKEN = 100


def reply(ids, finish_reason="stop", logprob=-0.5, **fields):
    choice = {"compact_logprobs": [[logprob, token_id] for token_id in ids], "text": "text"}
    return {"choices": [{"index": 0, "finish_reason": finish_reason, **choice, **fields}]}


def fake_weights(folder, logprob):
    """A folder that makes a fake engine give every token this logprob."""
    folder.mkdir()
    (folder / "model.safetensors").write_text(str(logprob))
    return folder


def check_for(logprob):
    return lambda token_ids: [logprob] * (len(token_ids) - 1)


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.002)


async def hang(request, body):
    await asyncio.Event().wait()


class FakeEngine:
    """Each generate request takes the next entry of `script`: a body, a response or a function that gives one.

    After that, `default` answers. `routes` replaces the answers of control routes in the same way.
    """

    def __init__(self, model, compact=True):
        self.script = deque()
        self.default = self.sample
        self.routes = {}
        self.requests = []
        self.calls = []
        self.aborted_ids = []
        self.open_requests = 0
        self.logprob = -0.5
        self.label = "default"
        self.keeps_cache = False
        self.paused = asyncio.Event()
        self._cache = {}
        self._model = model
        self._compact = compact

    async def start(self):
        application = web.Application()
        application.router.add_route("*", "/{path:.*}", self._handle)
        self._runner = web.AppRunner(application, handler_cancellation=True, shutdown_timeout=0.01)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0, backlog=1024).start()
        self.url = f"http://127.0.0.1:{self._runner.addresses[0][1]}"
        return self

    async def stop(self):
        await self._runner.cleanup()

    def sample(self, request, body):
        count = min(body["sampling_params"]["max_tokens"], 3)
        logprob = self._cache.setdefault(tuple(body["token_ids"]), self.logprob)
        spans = [{"version": self.label, "start": 0, "end": count}]
        return reply([TOKEN] * count, logprob=logprob, weight_versions=spans)

    async def _handle(self, request):
        body = json.loads(await request.read() or "null")
        self.headers = request.headers
        if body == {} and request.path == "/inference/v1/generate":
            return web.Response(status=400)
        if request.method == "POST" and request.path in ("/inference/v1/rollout", "/inference/v1/generate"):
            self.requests.append(body)
            self.calls.append("generate")
            self.route = request.path
            self.open_requests += 1
            try:
                return await self._answer(self.script.popleft() if self.script else self.default, request, body)
            finally:
                self.open_requests -= 1
        if request.method == "POST":
            self.calls.append(request.path)
        return await self._answer(self.routes.get(request.path, self._control), request, body)

    async def _answer(self, answer, request, body):
        if callable(answer) and not isinstance(answer, web.StreamResponse):
            answer = answer(request, body)
        if inspect.isawaitable(answer):
            answer = await answer
        return answer if isinstance(answer, web.StreamResponse) else web.json_response(answer)

    def _control(self, request, body):
        match request.path:
            case "/v1/models":
                return {"data": [{"id": self._model, "max_model_len": CONTEXT}]}
            case "/inference/v1/rollout" if self._compact:
                return {"protocol": 1, "encodings": ["pairs", "packed"], "features": ["flush"]}
            case "/weight_info":
                return {"weight_version": self.label}
            case "/inference/v1/abort_requests":
                self.aborted_ids += body["request_ids"]
            case "/pause":
                self.paused.set()
            case "/resume":
                self.paused.clear()
            case "/collective_rpc":
                self.logprob = float(Path(body["kwargs"]["weights_path"], "model.safetensors").read_text())
            case "/reset_prefix_cache":
                if not self.keeps_cache:
                    self._cache.clear()
            case "/update_weight_version":
                self.label = body["new_version"]
            case _:
                return web.Response(status=404)
        return {"success": True}
