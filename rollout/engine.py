"""One engine as the client sees it: it runs single tries, and knows which of them are in flight."""

import asyncio
import contextlib
import functools
import time
from collections.abc import AsyncIterator, Awaitable
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from rollout.deadlines import Deadlines
from rollout.dialects import Dialect
from rollout.errors import EngineError, ReplyError, RolloutError, UnreachableError, WrongVersionError
from rollout.fleet import Endpoint
from rollout.generation import Generation, new_request_id, version_of
from rollout.records import Scores
from rollout.replies import Reply, check_reply
from rollout.score_replies import check_scores
from rollout.transport import Link

T = TypeVar("T")
ABORT_TIMEOUT = 5.0
IDLE_POLL = 0.002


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
    # Times that an engine left the rotation, and that one was restarted.
    engine_faults: int = 0
    restarts: int = 0


@contextlib.asynccontextmanager
async def answer_within(seconds: float) -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(seconds):
            yield
    except TimeoutError:
        raise UnreachableError(f"no answer in {seconds:g} s: raise stall_timeout if it is only slow") from None


class Connection(NamedTuple):
    endpoint: Endpoint
    link: Link
    dialect: Dialect


class Engine:
    """Replica `index` of a fleet, through all its restarts. With `split_tokens`, it asks for no more at once."""

    def __init__(
        self, index: int, connection: Connection, width: int, split_tokens: int | None, counters: Counters
    ) -> None:
        self.index = index
        self.connect(connection)
        self._first_label = self.dialect.version_label
        # Why it is out of the rotation, or None while it is in.
        self.fault: str | None = None
        # False while it is dead, frozen or restarting, when an update would only wait for it.
        self.answers = True
        self.left = asyncio.Event()
        self.last_recovery_error: str | None = None
        self.failures_in_a_row = 0
        # Whether an update has begun on it and has not been shown to be complete.
        self.in_doubt = False
        # Grows with every valid reply or line.
        self.heard = 0
        self._width = width
        self._split_tokens = split_tokens
        self._counters = counters
        self._deadlines = Deadlines()
        self._aborts: set[asyncio.Task[None]] = set()

    @property
    def load(self) -> int:
        return len(self._deadlines)

    @property
    def can_score(self) -> bool:
        return type(self.dialect).score is not Dialect.score

    @property
    def has_its_first_weights(self) -> bool:
        """Whether it is at the version that it had when the client opened, or one that someone else has sent."""
        return version_of(self.dialect.version_label) >= version_of(self._first_label)

    def connect(self, connection: Connection) -> None:
        self.endpoint, self._link, self.dialect = connection
        self.version = version_of(self.dialect.version_label)
        self._version_is_ours = False

    def expect_version(self, version: int) -> None:
        """From now on, tokens with another label mean that the engine has lost these weights."""
        self.version, self._version_is_ours = version, True
        self.heard += 1

    async def run_try(self, generation: Generation, timeout: float) -> None:
        """Adds to `generation` what one request brings. It is unfinished if the engine aborted it."""
        dialect = self.dialect
        request = generation.next_request(None if dialect.flushes else self._split_tokens)
        body, receive = dialect.encode(request), functools.partial(self._receive, generation, self.version)
        try:
            await self._in_flight(request.id, timeout, self._link.generate(dialect.route, body, receive))
        finally:
            generation.end_try(dialect.longest_prompt)
        if not generation.try_ended:
            raise ReplyError(f"the reply ends at position {generation.count} without a finish_reason")

    async def score(self, token_ids: list[int], top_k: int, timeout: float) -> Scores:
        request_id = new_request_id()
        scores = await self._in_flight(
            request_id, timeout, self.dialect.score(request_id, token_ids, top_k, self._width)
        )
        check_scores(scores, len(token_ids) - 1, top_k, self._width)
        self.heard += 1
        return scores

    def interrupt(self) -> None:
        """Fails every try in flight. Each keeps the tokens that it has received."""
        self._deadlines.shorten_all(0)

    async def wait_until_idle(self, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while self._deadlines and time.monotonic() < deadline:
            await asyncio.sleep(IDLE_POLL)
        return not self._deadlines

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
        elif reply.label_spans:
            self.version = version_of(reply.label_spans[-1].version)
        self._counters.compact_fallbacks += reply.fell_back
        generation.add(reply, version)
        self.heard += 1

    async def _in_flight(self, request_id: str, timeout: float, call: Awaitable[T]) -> T:
        self._counters.requests += 1
        deadline = asyncio.timeout(None)
        try:
            async with deadline:
                self._deadlines.add(deadline, timeout)
                return await call
        except TimeoutError:
            self._abort_soon(request_id)
            raise EngineError(self.fault or f"no complete reply within its timeout of {timeout:g} s") from None
        except asyncio.CancelledError:
            self._abort_soon(request_id)
            raise
        finally:
            self._deadlines.discard(deadline)

    def _require_version(self, reply: Reply, version: int) -> None:
        for span in reply.label_spans:
            if span.end > span.start and str(span.version) != str(version):
                raise WrongVersionError(f"it labels its tokens as version {span.version}, not {version}")

    def _abort_soon(self, request_id: str) -> None:
        if not self.answers:
            return
        task = asyncio.create_task(self._abort(request_id))
        self._aborts.add(task)
        task.add_done_callback(self._aborts.discard)

    async def _abort(self, request_id: str) -> None:
        # The closed connection also frees the slot, unless a proxy hides it. So a failure here is harmless.
        with contextlib.suppress(RolloutError, TimeoutError):
            async with asyncio.timeout(ABORT_TIMEOUT):
                await self.dialect.abort(request_id)
