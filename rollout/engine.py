"""One engine as the client sees it: it runs single tries, and knows which of them are in flight."""

import asyncio
import contextlib
import functools
from collections.abc import Awaitable
from dataclasses import dataclass
from typing import TypeVar

from rollout.deadlines import Deadlines
from rollout.dialects import Dialect
from rollout.errors import EngineError, ReplyError, RolloutError
from rollout.fleet import Endpoint
from rollout.generation import Generation, new_request_id, version_of
from rollout.records import Scores
from rollout.replies import Reply, check_reply
from rollout.score_replies import check_scores
from rollout.transport import Link

T = TypeVar("T")
ABORT_TIMEOUT = 5.0
DRAIN_POLL = 0.005


@dataclass
class Counters:
    """Totals since the client opened."""

    requests: int = 0
    retries: int = 0
    # Replies whose compact field was malformed, and whose standard fields were read instead.
    compact_fallbacks: int = 0
    # Completions whose text was decoded here.
    local_decodes: int = 0
    # Completions that an engine ended for their length before max_tokens.
    cut_short: int = 0


class Engine:
    def __init__(self, endpoint: Endpoint, link: Link, dialect: Dialect, width: int, counters: Counters) -> None:
        self.endpoint = endpoint
        self.dialect = dialect
        self.version = version_of(dialect.version_label)
        self._version_is_ours = False
        # Why the engine's weights are in doubt. It gets no requests until an update clears this.
        self.doubt: str | None = None
        self._link = link
        self._width = width
        self._counters = counters
        self._deadlines = Deadlines()
        self._aborts: set[asyncio.Task[None]] = set()

    @property
    def load(self) -> int:
        return len(self._deadlines)

    def expect_version(self, version: int) -> None:
        """From now on, tokens with another label mean that the engine has lost these weights."""
        self.version, self._version_is_ours = version, True

    async def run_try(self, generation: Generation, timeout: float) -> None:
        """Adds to `generation` what one request brings. It is unfinished if the engine aborted it."""
        request = generation.next_request()
        body, receive = self.dialect.encode(request), functools.partial(self._receive, generation, self.version)
        try:
            await self._in_flight(request.id, timeout, self._link.generate(self.dialect.route, body, receive))
        finally:
            generation.end_try(self.dialect.longest_prompt)
        if not generation.try_ended:
            raise ReplyError(f"the reply ends at position {generation.count} without a finish_reason")

    async def score(self, token_ids: list[int], top_k: int, timeout: float) -> Scores:
        request_id = new_request_id()
        scores = await self._in_flight(
            request_id, timeout, self.dialect.score(request_id, token_ids, top_k, self._width)
        )
        check_scores(scores, len(token_ids) - 1, top_k, self._width)
        return scores

    async def drain(self, grace: float) -> None:
        """Ends every try on a paused engine. One that arrived after the pause would wait there for ever."""
        self._deadlines.shorten_all(grace)
        while self._deadlines:
            await asyncio.sleep(DRAIN_POLL)
        await self.finish_aborts()

    async def finish_aborts(self) -> None:
        if self._aborts:
            await asyncio.wait(self._aborts)

    def _receive(self, generation: Generation, version: int, body: bytes, whole: bool) -> None:
        reply = self.dialect.parse(body, self._width)
        if not self.dialect._checks_replies:
            check_reply(reply, self._width)
        # Its tokens may include the end token, so it cannot be continued.
        if whole and reply.finish_reason is None:
            raise ReplyError(f"finish_reason is missing after position {len(reply.token_ids)}")
        if self._version_is_ours:
            self._require_version(reply, version)
        self._counters.compact_fallbacks += reply.fell_back
        generation.add(reply, version)

    async def _in_flight(self, request_id: str, timeout: float, call: Awaitable[T]) -> T:
        self._counters.requests += 1
        deadline = asyncio.timeout(None)
        try:
            async with deadline:
                self._deadlines.add(deadline, timeout)
                return await call
        except TimeoutError:
            self._abort_soon(request_id)
            raise EngineError(f"no complete reply within its timeout of {timeout:g} s") from None
        except asyncio.CancelledError:
            self._abort_soon(request_id)
            raise
        finally:
            self._deadlines.discard(deadline)

    def _require_version(self, reply: Reply, version: int) -> None:
        for span in reply.label_spans:
            if span.end > span.start and str(span.version) != str(version):
                fault = f"it labels its tokens as version {span.version}, not {version}"
                self.doubt = f"Engine {self.endpoint.url} was restarted, or updated by someone else: {fault}."
                raise EngineError(fault)

    def _abort_soon(self, request_id: str) -> None:
        task = asyncio.create_task(self._abort(request_id))
        self._aborts.add(task)
        task.add_done_callback(self._aborts.discard)

    async def _abort(self, request_id: str) -> None:
        # The closed connection also frees the slot, unless a proxy hides it. So a failure here is harmless.
        with contextlib.suppress(RolloutError, TimeoutError):
            async with asyncio.timeout(ABORT_TIMEOUT):
                await self.dialect.abort(request_id)
