"""The asyncio client: prompts in, checked token ids and logprobs out."""

import asyncio
import functools
import logging
import os
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any, Literal, Self, cast

from rollout.chat.recorder import Recorder, check_host
from rollout.dialects import Preferences
from rollout.dialects.registry import find_dialects, open_dialect
from rollout.engine import Connection, Counters, Engine
from rollout.errors import ContextFullError, RolloutError, UnreachableError, require
from rollout.fleet import Endpoint, Fleet, UrlFleet
from rollout.generation import Generation
from rollout.health import Health
from rollout.lanes import Lane
from rollout.model import Model, Prompt, read_chat_template
from rollout.records import Completion, Scores, TokenIds
from rollout.rotation import Rotation
from rollout.router import Router
from rollout.sampling import Sampling
from rollout.sleep import Sleep
from rollout.threads import off_loop
from rollout.transport import Limits, Link, Pools
from rollout.updates import Updates
from rollout.weights import Check, Probe, WeightUpdate, probe_prompt

DEFAULT_SAMPLING = Sampling()

log = logging.getLogger(__name__)


class Client:
    """Generates on one or more engines that serve the same model. Use it with `async with`.

    Args:
        engines: What `launch()` returned, a URL, or several URLs.
        model: The folder or hub name with the model's config and tokenizer. By default, what the engines name.
        chat_template: Jinja text, or a file of it, in place of the model's template.
        engine: The kind of engine, or "auto".
        api_key: The key for engines that are given by URL.
        admin_key: Their key for control routes, if that is another one.
        encoding: The compact form to ask for, where an engine offers it.
        text: "engine" asks the engine for text; "local" decodes it here.
        flush_tokens: How often a long reply is sent on, so that a crash loses no more. None waits for its end.
        split_requests: On routes that cannot flush, asks for `flush_tokens` at a time, to the same end.
        keep_prefix_cache: True lets prefixes that older weights computed serve newer ones.
        send_seeds: False leaves all randomness to the engines.
        agent_host: The address that `session.base_url` listens on.
        limits: Pool size, deadlines and retries.
    """

    def __init__(
        self,
        engines: Fleet | str | Sequence[str],
        *,
        model: str | os.PathLike[str] | None = None,
        chat_template: str | os.PathLike[str] | None = None,
        engine: str = "auto",
        api_key: str | None = None,
        admin_key: str | None = None,
        encoding: Literal["packed", "pairs"] = "packed",
        text: Literal["engine", "local"] = "engine",
        flush_tokens: int | None = 512,
        split_requests: bool = False,
        keep_prefix_cache: bool = False,
        send_seeds: bool = True,
        agent_host: str = "127.0.0.1",
        limits: Limits | None = None,
    ) -> None:
        require(encoding in ("packed", "pairs"), f"encoding must be 'packed' or 'pairs', not {encoding!r}")
        require(text in ("engine", "local"), f"text must be 'engine' or 'local', not {text!r}")
        require(flush_tokens is None or flush_tokens >= 1, "flush_tokens must be at least 1, or None")
        require(flush_tokens or not split_requests, "split_requests needs flush_tokens, for the size of its parts")
        self._fleet = engines if isinstance(engines, Fleet) else UrlFleet(engines, api_key, admin_key)
        self._model_name = None if model is None else os.fspath(model)
        self._chat_template = read_chat_template(chat_template) if chat_template else None
        check_host(agent_host)
        self._agent_host = agent_host
        self._dialects = find_dialects(engine)
        self._preferences = Preferences(encoding, text == "engine", flush_tokens, keep_prefix_cache)
        self._split_tokens = flush_tokens if split_requests else None
        self._send_seeds = send_seeds
        self._limits = limits or Limits()
        self._pools: Pools | None = None
        self._is_asleep = False
        self.counters = Counters()

    async def __aenter__(self) -> Self:
        require(self._pools is None, "this client is already open")
        endpoints = self._fleet.endpoints()
        pools = Pools(self._limits, len(endpoints))
        connect = functools.partial(self._connect, pools)
        try:
            connections = [await connect(endpoint) for endpoint in endpoints]
            name = self._model_name or endpoints[0].model or connections[0].dialect.model
            self._model = await off_loop(Model, name, self._chat_template)
        except BaseException:
            await pools.close()
            raise
        self._engines = [
            Engine(index, connection, self._model.width, self._split_tokens, self.counters)
            for index, connection in enumerate(connections)
        ]
        self._context_length = min(filter(None, (c.dialect.context_length for c in connections)), default=None)
        limits = (c.dialect.longest_prompt for c in connections)
        self._longest_prompt = min(filter(None, [(self._context_length or 2**31) - 1, *limits]))
        rotation = Rotation(self._engines, self._limits.requests_per_engine, self.counters)
        self._router = Router(rotation, self._limits, self.counters)
        self._updates = Updates(self._fleet, rotation, self._limits)
        self._health = Health(self._fleet, connect, rotation, self._updates, self._limits, self.counters)
        self._recorder = Recorder(self._agent_host, name)
        self._rotation, self._pools = rotation, pools
        for url, route in self.routes.items():
            log.info("Generating through %s%s", url, route)
        return self

    async def __aexit__(self, *_: object) -> None:
        pools, self._pools = self._pools, None
        if pools:
            try:
                await self._recorder.close()
                await self._health.close()
                self._rotation.close()
                for engine in self._engines:
                    await engine.finish_aborts()
            finally:
                await pools.close()
                await self._updates.close()

    @property
    def version(self) -> int:
        """The version of the weights that new requests get."""
        self._require_open()
        return self._updates.version

    @property
    def routes(self) -> dict[str, str]:
        """The route that each engine is asked through, by the engine's URL."""
        self._require_open()
        return {engine.endpoint.url: engine.dialect.route for engine in self._engines}

    @property
    def can_score(self) -> bool:
        self._require_open()
        return all(engine.can_score for engine in self._engines)

    async def encode(self, prompt: Prompt) -> TokenIds:
        """The ids that `generate` would send for `prompt`."""
        self._require_open()
        if isinstance(prompt, str) or (isinstance(prompt, Sequence) and prompt and isinstance(prompt[0], Mapping)):
            return await off_loop(self._model.encode, cast(Any, prompt))
        return self._model.checked_ids(cast(Any, prompt))

    async def generate(self, prompt: Prompt, sampling: Sampling = DEFAULT_SAMPLING) -> Completion:
        """Samples one completion of token ids, chat messages, or a string taken as it is.

        If the context ends before `max_tokens`, so does the completion, with the finish reason "length".
        """
        return await self._generate(prompt, sampling, Lane())

    async def _generate(self, prompt: Prompt, sampling: Sampling, lane: Lane) -> Completion:
        self._require_open()
        prompt_ids = (type(prompt) is list and self._model.as_id_list(prompt)) or await self.encode(prompt)
        seed = sampling.seed if self._send_seeds else None
        generation = Generation(prompt_ids, sampling, self._budget(len(prompt_ids), sampling), seed)
        await self._router.finish(generation, lane)
        if generation.was_cut_short:
            self.counters.cut_short += 1
            if self.counters.cut_short == 1:
                log.warning(
                    "An engine ended a reply at %d tokens, before max_tokens: it has a limit of its own",
                    generation.count,
                )
        if self._preferences.engine_text and (completion := generation.with_engine_text()):
            return completion
        self.counters.local_decodes += 1
        return await off_loop(self._decode, generation)

    async def score(self, token_ids: Sequence[int] | TokenIds, *, start: int = 1, top_k: int = 0) -> Scores:
        """The logprob of each of `token_ids[start:]`, given the tokens before it, always at temperature 1.

        The first token has nothing before it, and so no score.
        """
        require(self.can_score, "these engines cannot score tokens: their dialect has no score method")
        ids = self._model.checked_ids(token_ids)
        require(1 <= start < len(ids), f"start must be at least 1 and below the {len(ids)} tokens, not {start}")
        require(0 <= top_k <= self._model.width, f"top_k must be from 0 to {self._model.width}, not {top_k}")
        require(
            len(ids) <= self._limits.score_tokens,
            f"{len(ids)} tokens are over the scoring budget of {self._limits.score_tokens}: "
            "raise Limits.score_tokens, if the engines have the memory",
        )
        scores = await self._router.score(ids.tolist(), int(top_k))
        rows = slice(start - 1, None)
        # Copies, so that the scores of a long prompt are not kept alive.
        return Scores(scores.logprobs[rows].copy(), scores.top_token_ids[rows].copy(), scores.top_logprobs[rows].copy())

    async def load_weights(
        self,
        folder: str | os.PathLike[str],
        version: int,
        *,
        check: Check | None = None,
        temperature: float = 1.0,
        tolerance: float | None = None,
    ) -> WeightUpdate:
        """Gives every engine the weights in a Hugging Face folder, or the LoRA adapter in one of peft's.

        Running generations go on afterwards.

        `check(token_ids)` returns the trainer's logprob, at `temperature`, of each token after the first.
        An engine whose own logprobs differ from those by more than `tolerance` on average has failed. The
        default is 0.001 for engines launched in float32, and 0.15 otherwise. Without `check`, the result is
        not `verified`.

        An engine that fails gets no requests until it holds these weights. If every engine fails, this raises.
        """
        self._require_awake()
        require(
            isinstance(version, int) and 0 <= version < 10**9,
            f"version must be a whole number from 0 to 999,999,999, not {version!r}",
        )
        require(0.01 <= temperature <= 2, f"the probe's temperature must be from 0.01 to 2, not {temperature}")
        folder = Path(folder).resolve()
        require(any(folder.glob("*.safetensors")), f"{folder} has no .safetensors file: use save_pretrained")
        probe = None
        if check:
            keeps_cache = self._preferences.keep_prefix_cache
            prompt = probe_prompt(self._model.width, self._context_length, fresh=keeps_cache)
            seed = version if self._send_seeds else None
            probe = Probe(prompt, check, temperature, tolerance, seed, self._limits.stall_timeout, not keeps_cache)
        return await self._updates.publish(folder, version, probe)

    @asynccontextmanager
    async def asleep(self) -> AsyncIterator[None]:
        """Inside this block the engines leave their GPUs to a trainer, and requests wait in the client.

        An engine that does not wake with the same logprobs gets no requests until it has its weights again.
        """
        self._require_awake()
        probe = probe_prompt(self._model.width, self._context_length)
        self._is_asleep = True
        try:
            async with Sleep(self._rotation, self._health, self._updates.lock, probe, self._limits).lasting():
                yield
        finally:
            self._is_asleep = False

    async def _connect(self, pools: Pools, endpoint: Endpoint) -> Connection:
        link = Link(endpoint, pools)
        try:
            async with asyncio.timeout(self._limits.connect_timeout):
                return Connection(endpoint, link, await open_dialect(self._dialects, link, self._preferences))
        except TimeoutError:
            raise UnreachableError(f"engine {link.url} did not answer within connect_timeout") from None
        except RolloutError as error:
            raise type(error)(f"cannot use engine {link.url}: {error}") from None

    def _decode(self, generation: Generation) -> Completion:
        return generation.with_local_text(self._model.tokenizer)

    def _budget(self, prompt_length: int, sampling: Sampling) -> int:
        if self._context_length is None:
            return int(sampling.max_tokens)
        if prompt_length > self._longest_prompt:
            raise ContextFullError(
                f"the prompt has {prompt_length} tokens, which leaves no room in the engines' context of "
                f"{self._context_length}: shorten it, or give the engines a longer context"
            )
        return min(int(sampling.max_tokens), self._context_length - prompt_length)

    def _require_awake(self) -> None:
        self._require_open()
        require(not self._is_asleep, "the engines are asleep: leave the asleep() block first")

    def _require_open(self) -> None:
        if self._pools is None:
            raise RolloutError("the client is not open: use it inside `async with Client(...) as client`")
