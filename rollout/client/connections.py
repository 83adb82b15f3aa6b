"""Connects to a fleet's engines. One that is down gets a placeholder, so that the client starts with the others."""

import asyncio
from collections.abc import Sequence
from typing import NoReturn, Self

from rollout.client.replica import Connection
from rollout.dialects import Dialect, Preferences, Request
from rollout.dialects.http import HttpSessions, Link
from rollout.dialects.registry import open_dialect
from rollout.errors import EngineError, RolloutError, UnreachableError
from rollout.fleet import Endpoint

# Opening a whole fleet's first connections in one turn would hold the event loop.
SECONDS_BETWEEN_CONNECTS = 0.001


class Absent(Dialect):
    """Stands in for the dialect of an engine that has never answered."""

    def __init__(self, error: EngineError) -> None:
        self.error = error

    @classmethod
    async def open(cls, link: Link, preferences: Preferences) -> Self | None:
        return None

    def encode(self, request: Request) -> NoReturn:
        raise self.error

    def parse(self, body: bytes, width: int) -> NoReturn:
        raise self.error


class Connector:
    def __init__(
        self, http: HttpSessions, dialects: Sequence[type[Dialect]], preferences: Preferences, timeout: float
    ) -> None:
        self.http = http
        self.preferences = preferences
        self._dialects = dialects
        self._timeout = timeout

    async def connect(self, endpoint: Endpoint) -> Connection:
        link = Link(endpoint, self.http)
        try:
            async with asyncio.timeout(self._timeout):
                return Connection(endpoint, link, await open_dialect(self._dialects, link, self.preferences))
        except TimeoutError:
            raise UnreachableError(f"engine {link.url} did not answer within connect_timeout") from None
        except RolloutError as error:
            raise type(error)(f"cannot use engine {link.url}: {error}") from None

    async def connect_all(self, endpoints: Sequence[Endpoint]) -> list[Connection]:
        """Raises if all engines are down, or if one refuses us: waiting would not fix a wrong key or address."""

        async def connect(index: int, endpoint: Endpoint) -> Connection:
            await asyncio.sleep(index * SECONDS_BETWEEN_CONNECTS)
            try:
                return await self.connect(endpoint)
            except EngineError as error:
                return Connection(endpoint, Link(endpoint, self.http), Absent(error))

        tasks = [asyncio.create_task(connect(*item)) for item in enumerate(endpoints)]
        try:
            connections = [await task for task in tasks]
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
        errors = [one.dialect.error for one in connections if isinstance(one.dialect, Absent)]
        if len(errors) == len(connections):
            others = f". No other of the {len(errors)} engines is up either" if errors[1:] else ""
            raise type(errors[0])(f"{errors[0]}{others}")
        return connections
