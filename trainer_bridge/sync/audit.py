"""Compares the tensors that engines hold with the trainer's, by checksum.

An update at a learning rate of 1e-6 hardly moves a logprob, but it changes the checksums. Engines rename, join and
shard tensors as they load them, each in its own way. So which of the trainer's tensors make up one of an engine's is
not assumed: it is found from the totals of two versions that differ in every weight.
"""

import itertools
import logging
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from rollout.client.replica import Replica
from rollout.client.weights.transport import WeightTransport
from rollout.errors import EngineError, WeightUpdateError
from rollout_weights.checksums import MODULUS, Totals
from trainer_bridge.sync.routes import ask

# As queries, keys and values are.
MOST_JOINED = 3
VOUCHING_SHARE = 0.9
NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")

log = logging.getLogger(__name__)


class Held(NamedTuple):
    """One of an engine's tensors: its dtype, and its total in each worker that has it."""

    dtype: str
    totals: tuple[int, ...]

    def is_made_of(self, total: int) -> bool:
        """Workers each have a copy, or each a shard."""
        return set(self.totals) == {total} or sum(self.totals) % MODULUS == total


class _Version(NamedTuple):
    sent: Mapping[str, Totals]
    held: dict[str, Held]

    def total(self, names: Sequence[str], dtype: str) -> int:
        return sum(self.sent[name][dtype] for name in names) % MODULUS


class Audit:
    def __init__(self) -> None:
        # By engine, so that one that loses a tensor cannot exempt that for the others.
        self._first: dict[int, _Version] = {}
        # By the names of an engine's tensors, since engines that are alike need one search.
        self._sources: dict[frozenset[str], dict[str, list[str]]] = {}
        self._is_learning = True
        self._sent_count = 0

    @property
    def vouches(self) -> bool:
        """Whether checksums cover nearly all tensors, so that stale ones would be caught."""
        covered = (len(_names_in(sources)) for sources in self._sources.values())
        return min(covered, default=0) > VOUCHING_SHARE * self._sent_count

    def stop_learning(self) -> None:
        self._is_learning = False
        self._first.clear()

    def check(self, engine: int, sent: Mapping[str, Totals], answers: Sequence[Mapping[str, Any]]) -> None:
        """Raises unless the engine that gave these `answers` holds what was `sent`, as far as that can be told."""
        version = _Version(sent, _held_in(answers))
        layout = frozenset(version.held)
        if self._is_learning and layout not in self._sources:
            first = self._first.setdefault(engine, version)
            if first.sent != sent:
                self._sources[layout], self._sent_count = _find_sources(first, version), len(sent)
                log.info("Checksums cover %d of an engine's %d tensors", len(self._sources[layout]), len(layout))
        sources = self._sources.get(layout, {})
        wrong = [
            name
            for name, names in sources.items()
            if not all(own in sent for own in names)
            or not version.held[name].is_made_of(version.total(names, version.held[name].dtype))
        ]
        if wrong:
            raise WeightUpdateError(
                f"{len(wrong)} of its tensors, such as {wrong[0]}, were lost or damaged as it loaded them: "
                "their checksums are not the trainer's"
            )


class AuditedTransport(WeightTransport):
    """Audits each engine that `transport` has loaded, before that resumes."""

    def __init__(self, transport: WeightTransport, audit: Audit, totals: Callable[[], Mapping[str, Totals] | None]):
        self._transport = transport
        self._audit = audit
        self._read_totals: Callable[[], Mapping[str, Totals] | None] | None = totals
        self._totals: Mapping[str, Totals] | None = None

    @property
    def can_resend(self) -> bool:
        return self._transport.can_resend

    async def open(self) -> None:
        await self._transport.open()

    async def prepare(self, replicas: Sequence[Replica]) -> Mapping[Replica, EngineError]:
        failures = await self._transport.prepare(replicas)
        if self._read_totals:
            self._totals, self._read_totals = self._read_totals(), None
        return failures

    async def send(self, replica: Replica, version: int) -> None:
        await self._transport.send(replica, version)
        if self._totals:
            self._audit.check(replica.index, self._totals, await ask(replica, {"action": "describe"}))

    async def close(self) -> None:
        await self._transport.close()


def _held_in(answers: Sequence[Mapping[str, Any]]) -> dict[str, Held]:
    held: dict[str, Held] = {}
    for answer in answers:
        for name, (dtype, total) in answer["totals"].items():
            held[name] = Held(dtype, (*held.get(name, Held(dtype, ())).totals, int(total, 16)))
    return held


def _find_sources(noisy: _Version, real: _Version) -> dict[str, list[str]]:
    """The engine's tensors that are made of the trainer's in both versions, with the names of those."""
    sources: dict[str, list[str]] = {}
    for name, names in _matches(noisy, real, noisy.held):
        if real.held[name].is_made_of(real.total(names, real.held[name].dtype)):
            sources.setdefault(name, names)
    unchanged = {name: own for name, own in real.held.items() if own == noisy.held[name] and any(own.totals)}
    for name, names in (*_matches(noisy, real, unchanged), *_matches(real, noisy, unchanged)):
        # An engine's own constants may equal weights that are still all ones, but lie elsewhere in the model.
        if name.split(".")[-3:-2] == names[0].split(".")[-3:-2]:
            raise WeightUpdateError(f"its {name} kept its old values when it was sent another {names[0]}")
    # A run that resumes sends neither version of what an engine started with. Then only its place gives it away.
    covered = _names_in(sources)
    lost = {
        _parent_of(name): name for name, own in real.sent.items() if name not in covered and own != noisy.sent[name]
    }
    for name in unchanged:
        if name.endswith(".weight") and (other := lost.get(_parent_of(name))):
            raise WeightUpdateError(f"its {name} kept its old values when it was sent another {other}")
    return sources


def _names_in(sources: Mapping[str, list[str]]) -> set[str]:
    return {name for names in sources.values() for name in names}


def _parent_of(name: str) -> str:
    """Such as a layer's attention, whose projections an engine may have joined."""
    return name.rsplit(".", 2)[0]


def _matches(version: _Version, other: _Version, held: Mapping[str, Held]) -> Iterator[tuple[str, list[str]]]:
    """Yields each of `held` with any tensors of `version` that add up to it, and that all differ in `other`."""
    for dtype in {own.dtype for own in held.values()}:
        wanted: dict[int, set[str]] = defaultdict(set)
        for name, own in held.items():
            for total in (own.totals[0], sum(own.totals) % MODULUS):
                wanted[total] |= {name} if own.dtype == dtype and own.is_made_of(total) else set()
        changed = {
            name: totals[dtype]
            for name, totals in version.sent.items()
            if dtype in totals and totals[dtype] != other.sent[name][dtype]
        }
        for names, total in _combinations(changed):
            yield from ((name, names) for name in wanted.get(total, ()))


def _combinations(totals: Mapping[str, int]) -> Iterator[tuple[list[str], int]]:
    """Tensors of one layer that an engine may have joined, with their total. The experts' count as one."""
    layers: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for name in totals:
        layer = NUMBER.search(name)
        layers[name[: layer.end()] if layer else ""][NUMBER.sub("", name)].append(name)
    for kinds in layers.values():
        units = [(names, sum(totals[name] for name in names)) for names in kinds.values()]
        yield from (([name], totals[name]) for names, _ in units if len(names) > 1 for name in names)
        for count in range(1, MOST_JOINED + 1):
            for joined in itertools.combinations(units, count):
                yield [name for names, _ in joined for name in names], sum(total for _, total in joined) % MODULUS
