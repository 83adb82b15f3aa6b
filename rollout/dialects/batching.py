"""Sends requests that come together in one POST, whose reply has their lines in the order that they are ready.

A POST costs both ends far more than a short reply does. Each request keeps its own result, error and cancellation.
"""

import asyncio
from collections.abc import Callable

import msgspec

from rollout.dialects.base import Dialect, Request
from rollout.dialects.http import Link, status_error
from rollout.dialects.reply import decode_body
from rollout.errors import RefusedError, ReplyError

# A group's prompts come from threads, and so not in one turn of the loop. This is less than a GPU's step.
LINGER_SECONDS = 0.002
MAX_REQUESTS = 32
MAX_PROMPT_TOKENS = 2**19

# Takes a body or a line, and whether that is the whole reply. Returns whether the reply has ended.
Receiver = Callable[[bytes, bool], bool]


class _Error(msgspec.Struct):
    code: int = 500


class _Envelope(msgspec.Struct, gc=False):
    request_id: str
    error: _Error | None = None


_ENVELOPE = msgspec.json.Decoder(_Envelope)


class Batcher:
    """Batches the requests to one engine, whose dialect has a `batch_route`."""

    def __init__(self, link: Link, dialect: Dialect) -> None:
        self._link = link
        self._dialect = dialect
        self._filling: _Batch | None = None
        # The loop holds tasks only weakly.
        self._posts: set[asyncio.Task[None]] = set()

    async def send(self, request: Request, receive: Receiver) -> None:
        """Like `Link.generate`. A cancelled request must be aborted by its id while others share its connection."""
        batch = self._filling
        if batch is None:
            batch = self._filling = _Batch(self._link, self._dialect)
            asyncio.get_running_loop().call_later(LINGER_SECONDS, self._post, batch)
        answered = batch.add(request, receive)
        if batch.is_full:
            self._post(batch)
        try:
            was_answered = await answered
        except BaseException:
            batch.abandon(request.id)
            raise
        if not was_answered:
            await self._link.generate(self._dialect.route, self._dialect.encode(request), receive)

    def _post(self, batch: "_Batch") -> None:
        if batch is self._filling:
            self._filling = None
            if post := batch.start():
                self._posts.add(post)
                post.add_done_callback(self._posts.discard)


class _Batch:
    def __init__(self, link: Link, dialect: Dialect) -> None:
        self._link = link
        self._dialect = dialect
        self._route = str(dialect.batch_route)
        self._requests: list[Request] = []
        self._prompt_tokens = 0
        # Those that wait for lines. A future's result is False if its request must be sent alone instead.
        self._open: dict[str, tuple[Receiver, asyncio.Future[bool]]] = {}
        self._abandoned: set[str] = set()
        self._has_lines = False
        self._post: asyncio.Task[None] | None = None

    @property
    def is_full(self) -> bool:
        return len(self._requests) >= MAX_REQUESTS or self._prompt_tokens >= MAX_PROMPT_TOKENS

    def add(self, request: Request, receive: Receiver) -> asyncio.Future[bool]:
        answered: asyncio.Future[bool] = asyncio.get_running_loop().create_future()
        self._requests.append(request)
        self._prompt_tokens += len(request.token_ids)
        self._open[request.id] = receive, answered
        return answered

    def start(self) -> asyncio.Task[None] | None:
        if len(self._open) > 1:
            self._post = asyncio.create_task(self._run())
        else:
            self._end_all(None)
        return self._post

    def abandon(self, request_id: str) -> None:
        self._open.pop(request_id, None)
        self._abandoned.add(request_id)
        self._close_if_unwanted()

    async def _run(self) -> None:
        try:
            await self._link.generate(self._route, self._take_body(), self._take_line)
            raise ReplyError("the reply to a batch ends before a finish_reason")
        except RefusedError as error:
            # Alone, only a request that is at fault is refused.
            self._end_all(error if self._has_lines else None)
        except Exception as error:
            self._end_all(error)

    def _take_body(self) -> bytes:
        requests, self._requests = self._requests, []
        return self._dialect.encode_batch([request for request in requests if request.id in self._open])

    def _take_line(self, line: bytes, _: bool) -> None:
        envelope = decode_body(line, _ENVELOPE)
        self._has_lines = True
        if not (member := self._open.get(envelope.request_id)):
            if envelope.request_id in self._abandoned:
                return
            raise ReplyError(f"a line of a batch is for {envelope.request_id!r:.60}, which expects none")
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
            self._abandoned.add(envelope.request_id)
        del self._open[envelope.request_id]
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
