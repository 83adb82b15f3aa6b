"""Bounds the tokens that are being scored on one engine."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager


class TokenBudget:
    def __init__(self, tokens: int) -> None:
        # Tokens that hold a part of the budget or wait for one.
        self.demand = 0
        self._free = tokens
        # First come, first served: short inputs must not starve a long one.
        self._queue = asyncio.Lock()
        self._released = asyncio.Event()

    @asynccontextmanager
    async def spend(self, tokens: int) -> AsyncIterator[None]:
        self.demand += tokens
        try:
            async with self._queue:
                while self._free < tokens:
                    self._released.clear()
                    await self._released.wait()
                self._free -= tokens
            try:
                yield
            finally:
                self._free += tokens
                self._released.set()
        finally:
            self.demand -= tokens
