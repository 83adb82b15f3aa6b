"""Sends requests that come together in one POST, whose reply has their lines in the order that they are ready.

A POST costs both ends far more than a short reply does. Each request keeps its own result, error and cancellation.
"""

import asyncio
import logging
from collections.abc import Callable

import msgspec

from rollout.dialects.base import Dialect, Request
from rollout.dialects.http import Link, Receiver, status_error
from rollout.dialects.reply import decode_body
from rollout.errors import EngineError, NotServedError, ReplyError, warn_once

# A group's prompts come from threads, and so not in one turn of the loop. This is less than a GPU's step.
LINGER_SECONDS = 0.002
MAX_PROMPT_TOKENS = 2**19
FIRST_REPEAT_SECONDS = 0.25

log = logging.getLogger(__name__)


class _Error(msgspec.Struct):
    code: int = 500


class _Envelope(msgspec.Struct, gc=False):
    request_id: str
    error: _Error | None = None


class _Choice(msgspec.Struct):
    finish_reason: str | None = None


class _Progress(msgspec.Struct):
    choices: list[_Choice] = []


_ENVELOPE = msgspec.json.Decoder(_Envelope)
_PROGRESS = msgspec.json.Decoder(_Progress)


class Batcher:
    """Batches up to `size` requests to one engine, whose dialect has a `batch_route`.

    A shared connection cannot be closed to end one request, so `abort` gets the id of any that runs unwanted.
    """

    def __init__(self, link: Link, dialect: Dialect, size: int, abort: Callable[[str], None]) -> None:
        self._link = link
        self._dialect = dialect
        self._size = size
        self._abort = abort
        self._filling: _Batch | None = None
        # The loop holds tasks only weakly.
        self._posts: set[asyncio.Task[None]] = set()

    async def send(self, request: Request, receive: Receiver) -> None:
        """Like `Link.generate`. `receive` returns whether the reply has ended."""
        batch = self._filling
        if batch is None:
            batch = self._filling = _Batch(self._link, self._dialect, self._abort)
            asyncio.get_running_loop().call_later(LINGER_SECONDS, self._dispatch, batch)
        answered = batch.add(request, receive)
        if len(batch.requests) >= self._size or batch.prompt_tokens >= MAX_PROMPT_TOKENS:
            self._dispatch(batch)
        try:
            was_answered = await answered
        except BaseException:
            batch.abandon(request.id)
            raise
        if not was_answered:
            await self._link.generate(self._dialect.route, self._dialect.encode(request), receive)

    def _dispatch(self, batch: "_Batch") -> None:
        if batch is self._filling:
            self._filling = None
            if post := batch.start():
                self._posts.add(post)
                post.add_done_callback(self._posts.discard)


class _Batch:
    def __init__(self, link: Link, dialect: Dialect, abort: Callable[[str], None]) -> None:
        self.requests: list[Request] = []
        self.prompt_tokens = 0
        self._link = link
        self._dialect = dialect
        self._abort = abort
        self._route = str(dialect.batch_route)
        # Those that wait for lines. A future's result is False if its request must be sent alone instead.
        self._open: dict[str, tuple[Receiver, asyncio.Future[bool]]] = {}
        self._abandoned: set[str] = set()
        # Those of them that were sent, and whose last line has not come.
        self._unwanted: set[str] = set()
        self._has_lines = False
        self._post: asyncio.Task[None] | None = None

    def add(self, request: Request, receive: Receiver) -> asyncio.Future[bool]:
        answered: asyncio.Future[bool] = asyncio.get_running_loop().create_future()
        self.requests.append(request)
        self.prompt_tokens += len(request.token_ids)
        self._open[request.id] = receive, answered
        return answered

    def start(self) -> asyncio.Task[None] | None:
        if len(self._open) > 1:
            self._post = asyncio.create_task(self._run())
        else:
            self._end_all(None)
        return self._post

    def abandon(self, request_id: str) -> None:
        if self._open.pop(request_id, None) and not self.requests:
            self._abort_until_ended(request_id)
        self._abandoned.add(request_id)
        self._close_if_unwanted()

    def _abort_until_ended(self, request_id: str) -> None:
        """Repeats a request's abort at growing intervals, since the first may reach the engine before the request."""
        call_later = asyncio.get_running_loop().call_later

        def abort_again(waited: float) -> None:
            if request_id in self._unwanted and self._post and not self._post.done():
                self._abort(request_id)
                call_later(2 * waited, abort_again, 2 * waited)

        self._unwanted.add(request_id)
        call_later(FIRST_REPEAT_SECONDS, abort_again, FIRST_REPEAT_SECONDS)

    async def _run(self) -> None:
        try:
            await self._link.generate(self._route, self._take_body(), self._take_line)
        except Exception as error:
            if isinstance(error, NotServedError):
                warn_once(log, f"Requests to {self._link.url} are no longer batched, as {error}")
                self._dialect.batch_route = None
            # If the batch could not be encoded or was refused, then alone only a request that is at fault fails.
            self._end_all(error if self._has_lines or isinstance(error, EngineError) else None)
        if self._open:
            self._end_all(ReplyError("the reply to a batch ends before a finish_reason"))

    def _take_body(self) -> bytes:
        requests, self.requests = self.requests, []
        return self._dialect.encode_batch([request for request in requests if request.id in self._open])

    def _take_line(self, line: bytes, _: bool) -> None:
        envelope = decode_body(line, _ENVELOPE)
        request_id, self._has_lines = envelope.request_id, True
        if not (member := self._open.get(request_id)):
            if request_id not in self._abandoned:
                raise ReplyError(f"a line of a batch is for {request_id!r:.60}, which expects none")
            if all(choice.finish_reason for choice in decode_body(line, _PROGRESS).choices):
                self._unwanted.discard(request_id)
            return
        receive, answered = member
        if answered.cancelled():
            return
        try:
            if envelope.error:
                raise status_error(self._route, envelope.error.code, line)
            if not receive(line, False):
                return
            answered.set_result(True)
        except Exception as error:
            answered.set_exception(error)
            self._abandoned.add(request_id)
            if not envelope.error:
                self._abort(request_id)
                self._abort_until_ended(request_id)
        del self._open[request_id]
        self._close_if_unwanted()

    def _close_if_unwanted(self) -> None:
        # Otherwise the reply ends by itself, and its connection is kept.
        if self._abandoned and not self._open and self._post:
            self._post.cancel()

    def _end_all(self, error: Exception | None) -> None:
        for _, answered in self._open.values():
            if answered.cancelled():
                continue
            if error:
                answered.set_exception(error)
            else:
                answered.set_result(False)
        self._open.clear()
