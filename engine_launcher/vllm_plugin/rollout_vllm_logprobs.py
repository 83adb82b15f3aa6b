"""Carries a step's logprobs from vLLM's engine core to its API server in one piece.

vLLM sends three small arrays for each token of each request, which cost the server more than all else about that token.
It has no public way to change that, so this wraps one method in each process. Tokens, stops, aborts, versions and
metrics stay vLLM's own. Logprobs that are not carried here simply arrive with the outputs.
"""

import contextlib
import functools
import os
import secrets
from collections.abc import Callable, Iterator
from typing import Any

from vllm.logger import init_logger

# The id of the extra output, which vLLM ignores as that of no request, and the argument that has a request's key.
NAME = "rollout-logprobs"

log = init_logger("vllm.rollout")


def install_sender() -> None:
    """A general plugin. Unlike `--scheduler-cls`, it keeps whichever scheduler vLLM or the user chooses."""
    # vLLM loads general plugins unasked, and this folder may be on its path only for the key's guard.
    if "rollout" not in os.environ.get("VLLM_PLUGINS", "").split(","):
        return
    try:
        from vllm.v1.core.sched.scheduler import Scheduler
        from vllm.v1.engine import EngineCoreOutput

        update = Scheduler.update_from_output
    except (ImportError, AttributeError):
        log.exception("The rollout plugin does not know this vLLM's scheduler")
        return

    @functools.wraps(update)
    def update_and_gather(scheduler: Any, *arguments: Any, **options: Any) -> Any:
        by_server = update(scheduler, *arguments, **options)
        try:
            for step in by_server.values():
                _gather(step, scheduler.requests, EngineCoreOutput)
        except Exception:
            Scheduler.update_from_output = update
            log.exception("The rollout plugin's fast path is off, as it does not know this vLLM's outputs")
        return by_server

    Scheduler.update_from_output = update_and_gather


def _gather(step: Any, requests: dict[str, Any], output_type: Any) -> None:
    """Moves the logprobs of marked requests into one extra output. A finished request keeps its last ones."""
    gathered = []
    rows: list[float] = []
    for output in step.outputs:
        if output.new_logprobs is not None and (request := requests.get(output.request_id)):
            extra = request.sampling_params.extra_args
            if extra and type(key := extra.get(NAME)) is int:
                # The sampled token is in the first column.
                token_ids, logprobs = output.new_logprobs[:2]
                for row in range(len(token_ids)):
                    rows += key, token_ids.item(row, 0), logprobs.item(row, 0)
                gathered.append(output)
    if rows:
        step.outputs.insert(0, output_type(NAME, [], kv_transfer_params={NAME: rows}))
        for output in gathered:
            output.new_logprobs = None


class Receiver:
    """The API server's end. `has_received` shows that both ends work."""

    def __init__(self) -> None:
        self.has_received = False
        self._takers: dict[int, Callable[[int, float], None]] = {}
        self._is_installed = False

    def install(self, engine: Any) -> None:
        processor = engine.output_processor
        process = processor.process_outputs

        def deliver_and_process(outputs: Any, *arguments: Any, **options: Any) -> Any:
            if outputs and outputs[0].request_id == NAME:
                self._deliver(outputs[0].kv_transfer_params[NAME])
            return process(outputs, *arguments, **options)

        processor.process_outputs = deliver_and_process
        self._is_installed = True

    @contextlib.contextmanager
    def diverting(self, parameters: Any, take: Callable[[int, float], None]) -> Iterator[None]:
        """Marks a request's sampling parameters, and gives `take` each of its tokens with its logprob."""
        # Random, so that no other request can name it.
        key = secrets.randbits(62)
        if self._is_installed:
            parameters.extra_args = {**(parameters.extra_args or {}), NAME: key}
        self._takers[key] = take
        try:
            yield
        finally:
            del self._takers[key]

    def _deliver(self, rows: list[Any]) -> None:
        self.has_received = True
        for key, token_id, logprob in zip(rows[::3], rows[1::3], rows[2::3], strict=True):
            if take := self._takers.get(key):
                take(token_id, logprob)
