"""SGLang's `/generate` and its control routes."""

import logging
from operator import attrgetter
from typing import Any, Literal, Self

import msgspec

from rollout.dialects import openai
from rollout.dialects.base import Dialect, Preferences, Request, encode_body
from rollout.dialects.http import Link
from rollout.dialects.reply import (
    Int32,
    LabelSpan,
    Reply,
    decode_body,
    read_ids,
    read_logprobs,
    require_same,
    require_tiling,
)
from rollout.dialects.scores import build_scores
from rollout.errors import EngineError, RefusedError, ReplyError, warn_once
from rollout.records import Scores, TokenIds
from rollout.threads import off_loop

# What its longest prompt leaves of the tokens that one request may hold.
PROMPT_MARGIN = 6

log = logging.getLogger(__name__)


class _ModelInfo(msgspec.Struct):
    model_path: str
    tokenizer_path: str | None = None
    weight_version: str | None = None


class _ServerInfo(msgspec.Struct):
    device: str | None = None
    max_req_input_len: int | None = None
    max_total_num_tokens: int | None = None
    page_size: int | None = None
    speculative_algorithm: str | None = None


class _Entry(msgspec.Struct, array_like=True, gc=False):
    logprob: float
    token_id: Int32


class _Finish(msgspec.Struct, gc=False):
    type: Literal["stop", "length", "abort"]
    matched: str | int | None = None
    message: str | None = None
    status_code: int | None = None


class _Meta(msgspec.Struct, gc=False):
    finish_reason: _Finish
    output_token_logprobs: list[_Entry] = []
    weight_version: str | None = None
    weight_versions: list[LabelSpan] | None = None


class _Body(msgspec.Struct, gc=False):
    output_ids: list[Int32]
    meta_info: _Meta
    text: str | None = None


class _ScoredEntry(msgspec.Struct, array_like=True, gc=False):
    logprob: float | None
    token_id: Int32


class _ScoredMeta(msgspec.Struct):
    input_token_logprobs: list[_ScoredEntry]
    input_top_logprobs: list[list[_ScoredEntry] | None] = []


class _ScoredBody(msgspec.Struct):
    meta_info: _ScoredMeta


_DECODER = msgspec.json.Decoder(_Body)
_SCORE_DECODER = msgspec.json.Decoder(_ScoredBody)


class SglangDialect(Dialect):
    route = "/generate"
    _checks_replies = True
    _takes_arrays = True

    def __init__(
        self, link: Link, preferences: Preferences, info: _ModelInfo, server: _ServerInfo, context_length: int | None
    ) -> None:
        self._link = link
        self._flush_cache = not preferences.keep_prefix_cache
        # On a CPU, a seed can kill the server: it needs kernels that may not be installed.
        self._takes_seeds = server.device != "cpu"
        self._seed_warning = _seed_warning(server)
        self.longest_prompt = server.max_req_input_len
        self.model = info.tokenizer_path or info.model_path
        # A small cache, or the tokens that speculative decoding reserves, make it shorter than the model's.
        request_limit = server.max_req_input_len and server.max_req_input_len + PROMPT_MARGIN
        # It accepts a request that needs its cache's last pages, and then never schedules it.
        cache_limit = server.max_total_num_tokens and server.max_total_num_tokens - 2 * (server.page_size or 1) - 1
        self.context_length = min(filter(None, [context_length, request_limit, cache_limit]), default=None)
        self.version_label = info.weight_version

    @classmethod
    async def open(cls, link: Link, preferences: Preferences) -> Self | None:
        info = await link.get("/model_info", _ModelInfo)
        if info is None:
            return None
        cards, server = await openai.read_model_cards(link), await link.get("/server_info", _ServerInfo)
        return cls(link, preferences, info, server or _ServerInfo(), cards[0].max_model_len if cards else None)

    def encode(self, request: Request) -> bytes:
        sampling = request.sampling
        if sampling.ignore_eos and sampling.stop_token_ids:
            raise RefusedError("SGLang ignores stop_token_ids when ignore_eos is set: use only one of them")
        if request.seed is not None:
            warn_once(log, self._seed_warning)
        parameters = {
            "n": 1,
            "max_new_tokens": request.max_tokens,
            "min_new_tokens": 0,
            "sampling_seed": request.seed if self._takes_seeds else None,
            "temperature": float(sampling.temperature),
            "top_k": int(sampling.top_k) or -1,
            "top_p": float(sampling.top_p),
            "min_p": float(sampling.min_p),
            "repetition_penalty": 1.0,
            "presence_penalty": 0.0,
            "frequency_penalty": 0.0,
            "stop": sampling.stop,
            "stop_token_ids": [int(token_id) for token_id in sampling.stop_token_ids],
            "ignore_eos": sampling.ignore_eos,
            "skip_special_tokens": True,
            "no_stop_trim": False,
        }
        return encode_body(_request_body(request.id, request.token_ids, parameters, start=-1, top_k=0))

    def parse(self, body: bytes, width: int) -> Reply:
        reply = decode_body(body, _DECODER)
        meta, finish = reply.meta_info, reply.meta_info.finish_reason
        if finish.status_code:
            kind = RefusedError if finish.status_code == 400 else EngineError
            raise kind(f"the request was aborted with status {finish.status_code}: {finish.message}")
        # It puts an end token in the place of the broken one.
        if finish.matched == "NaN happened":
            raise EngineError("the model's logits are not finite: its weights may have diverged")
        entries, field = meta.output_token_logprobs, "output_token_logprobs"
        ids = read_ids(reply.output_ids, len(reply.output_ids), width, "output_ids")
        named = read_ids(map(attrgetter("token_id"), entries), len(entries), width, field)
        require_same(ids, named, f"output_ids and {field}")
        logprobs = read_logprobs(map(attrgetter("logprob"), entries), len(entries), field)
        spans = meta.weight_versions or ([LabelSpan(meta.weight_version, 0, len(ids))] if meta.weight_version else ())
        require_tiling(spans, len(ids))
        return Reply(ids, logprobs, reply.text, finish.type, finish.matched, spans)

    async def abort(self, request_id: str) -> None:
        await self._link.post("/abort_request", {"rid": request_id}, admin=True)

    async def wait_for_progress(self) -> None:
        # It answers when the scheduler has produced anything, for any request.
        await self._link.get_text("/health_generate")

    async def tokenize(self, text: str) -> list[int] | None:
        return await openai.tokenize(self._link, text)

    async def score(self, request_id: str, token_ids: list[int], top_k: int, width: int) -> Scores:
        parameters = {"max_new_tokens": 0, "temperature": 1.0}
        reply = await self._link.infer(self.route, _request_body(request_id, token_ids, parameters, 0, top_k))
        return await off_loop(_parse_scores, reply, token_ids, top_k, width)

    async def pause(self) -> None:
        try:
            await self._link.post("/pause_generation", {"mode": "abort"}, admin=True)
        except RefusedError as error:
            raise RefusedError(f"{error}. To update weights, give SGLang and the client an admin key") from None

    async def load_weights(self, path: str, version: int) -> None:
        body = {"model_path": path, "weight_version": str(version), "flush_cache": self._flush_cache}
        reply = await self._link.post("/update_weights_from_disk", body, admin=True)
        if not (isinstance(reply, dict) and reply.get("success")):
            raise EngineError(f"/update_weights_from_disk answered {reply}")

    async def resume(self) -> None:
        await self._link.post("/continue_generation", {}, admin=True)


def _seed_warning(server: _ServerInfo) -> str:
    if server.device == "cpu":
        return "SGLang gets no seeds on a CPU, where they can kill it, so its samples do not repeat"
    if server.speculative_algorithm:
        return "SGLang ignores seeds under speculative decoding, so its samples do not repeat"
    return "Seeds put SGLang on its slower sampler. If samples need not repeat, set send_seeds=False"


def _request_body(
    request_id: str, token_ids: list[int] | TokenIds, parameters: dict[str, Any], start: int, top_k: int
) -> dict[str, Any]:
    return {
        "rid": request_id,
        "input_ids": token_ids,
        "sampling_params": parameters,
        "return_logprob": True,
        "logprob_start_len": start,
        "top_logprobs_num": top_k,
    }


def _parse_scores(body: bytes, token_ids: list[int], top_k: int, vocab_size: int) -> Scores:
    meta = decode_body(body, _SCORE_DECODER).meta_info
    # It scores the vocabulary's last id like any other, but reports it as 0.
    as_reported = [token_id % (vocab_size - 1) for token_id in token_ids]
    if [entry.token_id for entry in meta.input_token_logprobs] not in (token_ids, as_reported):
        raise ReplyError("input_token_logprobs is not about the tokens that were sent")
    # An alternative's -inf arrives as null.
    alternatives = [
        [(entry.token_id, float("-inf") if entry.logprob is None else entry.logprob) for entry in entries or ()]
        for entries in meta.input_top_logprobs[1:]
    ]
    logprobs = [entry.logprob for entry in meta.input_token_logprobs[1:]]
    return build_scores(logprobs, alternatives, top_k)
