"""Chooses the route for a trainer's weights, proves that they arrive by it, and sends each version."""

import contextlib
import logging
from collections.abc import Mapping
from pathlib import Path

from rollout.blocking import BlockingClient
from rollout.client.core import core_of
from rollout.client.weights.calibration import Calibration
from rollout.client.weights.update import WeightUpdate
from rollout.errors import WeightUpdateError
from rollout.fleet import PlacedFleet
from trainer_bridge.spec import WeightTransportName
from trainer_bridge.sync.audit import Audit, AuditedTransport
from trainer_bridge.sync.files import FileRoute
from trainer_bridge.sync.memory import MemoryRoute
from trainer_bridge.sync.noise import noisy_weights
from trainer_bridge.sync.routes import Route
from trainer_bridge.sync.workers import trains_adapter, workers_of
from trainer_bridge.trainer import WeightSource

FASTEST_FIRST: tuple[WeightTransportName, ...] = ("memory", "broadcast", "files")

log = logging.getLogger(__name__)


class WeightSync:
    """`prove` comes first, and then `publish` for each version. Any files go under `parent`.

    Attributes:
        transport: The name that was asked for, and after `prove` that of the route in use.
    """

    def __init__(
        self,
        client: BlockingClient,
        trainer: WeightSource,
        parent: Path,
        temperature: float,
        tolerance: float | None,
        transport: WeightTransportName,
    ) -> None:
        self.transport = transport
        self._client = client
        self._trainer = trainer
        self._parent = parent
        self._temperature = temperature
        self._tolerance = tolerance
        self._route: Route | None = None
        self._calibration: Calibration | None = None

    @property
    def metrics(self) -> Mapping[str, float]:
        return self._route.metrics if self._route else {}

    def prove(self, version: int) -> WeightUpdate:
        """Sends clearly changed weights and then the real ones, as `version`, by the fastest route that takes both.

        One training step can move logprobs less than bfloat16 rounding does, so its probe would pass an engine
        that ignored the update.
        """
        # An adapter is small, and engines take it only as files.
        names = ("files",) if trains_adapter(self._trainer) else FASTEST_FIRST
        reasons: dict[str, str] = {}
        for name in names if self.transport == "auto" else (self.transport,):
            if name == "files" and reasons:
                why = ". ".join(f'Not "{other}": {reason}' for reason, other in reasons.items())
                log.warning(
                    'Weights travel as files, which is slower. %s. To accept that, set weight_transport to "files"', why
                )
            try:
                update = self._prove(name, version)
            except WeightUpdateError as error:
                if self._route:
                    self._route.close(failed=True)
                if name == "files":
                    raise
                if name == self.transport:
                    raise WeightUpdateError(
                        f'weight_transport "{name}" does not work here: {str(error).rstrip(".")}. '
                        'Set it to "auto" for the fastest that does'
                    ) from None
                reasons.setdefault(str(error).rstrip("."), name)
            else:
                log.info('Weights travel by "%s"', name)
                self.transport = name
                return update
        raise AssertionError("files come last")

    def publish(self, version: int) -> WeightUpdate:
        assert self._route, "prove() comes first"
        with self._route.transport() as transport:
            update = core_of(self._client).update_weights(
                AuditedTransport(transport, self._audit, self._route.totals),
                version,
                lambda token_ids: self._trainer.logprobs(token_ids, self._temperature),
                self._temperature,
                self._tolerance,
                self._calibration,
            )
            return self._client._thread.wait(update)

    def close(self) -> None:
        if self._route:
            self._route.close()
        # It refers to this object, which would then keep the trainer until a collection.
        self._calibration = None

    def _prove(self, name: WeightTransportName, version: int) -> WeightUpdate:
        core, self._route = core_of(self._client), None
        self._route = self._new_route(name)
        self._route.open()
        self._audit = Audit()
        self._calibration = None
        if self._tolerance is None:
            self._calibration = Calibration(lambda token_ids: self._trainer.logprobs(token_ids, 1.0))
        # An engine that is down is checked when it comes.
        absent = {replica.state.fault for replica in core.pool.replicas if not replica.is_reachable}
        try:
            with noisy_weights(self._trainer, self._parent, core.model.vocab_size, self._tolerance):
                proof = self.publish(version)
        except BaseException:
            # No engine is left with the noise, if that can be helped.
            with contextlib.suppress(Exception):
                self.publish(version)
            raise
        restored = self.publish(version)
        if faults := [fault for fault in proof.left_out if fault not in absent]:
            raise WeightUpdateError(" ".join(faults))
        self._audit.stop_learning()
        if self._calibration:
            self._calibration.settle(follows=self._audit.vouches)
        return restored

    def _new_route(self, name: WeightTransportName) -> Route:
        if name == "files":
            return FileRoute(self._client, self._trainer, self._parent)
        if trains_adapter(self._trainer):
            raise WeightUpdateError("engines take a LoRA adapter only as files")
        if not (workers := workers_of(self._trainer)):
            raise WeightUpdateError("the trainer has no named_weights() to go with its save_weights()")
        if name == "memory":
            return MemoryRoute(self._client, workers)
        if not isinstance(fleet := core_of(self._client).options.fleet, PlacedFleet):
            raise WeightUpdateError("it reaches only engines that launch() started")
        # It imports Ray, which a client for engines given by URL need not have.
        from trainer_bridge.sync.broadcast import BroadcastRoute

        return BroadcastRoute(self._client, workers, fleet)
