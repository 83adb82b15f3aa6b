import asyncio
import collections


class Iterations:
    """Counts events by the iteration of the loop that they happen in."""

    def __init__(self):
        self.now, self.events = 0, collections.defaultdict(collections.Counter)
        self._tick()

    def _tick(self):
        self.now += 1
        self.next_tick = asyncio.get_running_loop().call_soon(self._tick)

    def note(self, event):
        self.events[event][self.now] += 1

    def total(self, event):
        return self.events[event].total()
