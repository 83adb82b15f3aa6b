"""Lets SGLang's workers take weights from shared memory, through its route /plugin_weight_update."""

import json
import logging
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from sglang.srt.distributed.communication_op import control_request_all_gather_object
from sglang.srt.managers.io_struct import PluginWeightUpdateReqOutput
from sglang.srt.plugins.hook_registry import HookRegistry, HookType
from sglang.srt.runtime_context import get_parallel
from torch import Tensor

from rollout_weights.memory import TransferError
from rollout_weights.receiver import answer

HANDLER = "rollout_weights"
MANAGERS = "sglang.srt.managers"
UPDATER = f"{MANAGERS}.scheduler_components.weight_updater.SchedulerWeightUpdaterManager"

log = logging.getLogger(__name__)


def register() -> None:
    # Not one of its own handlers: those cannot answer, and need a session that a lost client would leave open.
    HookRegistry.register(f"{UPDATER}.plugin_weight_update", _receive, HookType.AROUND)
    HookRegistry.register(f"{MANAGERS}.scheduler.Scheduler.get_internal_state", _advertise, HookType.AFTER)


def _advertise(reply: Any, *_: object) -> None:
    reply.internal_state["rollout_receives_weights"] = True


def _receive(original: Callable[[Any, Any], Any], manager: Any, request: Any) -> Any:
    """Runs in every worker. The reply's message is JSON: the workers' answers, by rank."""
    if request.handler != HANDLER:
        return original(manager, request)
    try:
        own = _answer(manager, request.payload)
    except Exception as error:
        # It would end the server. These are SGLang's internals, which another version may have changed.
        log.exception("The weight receiver failed")
        own = {"error": f"the plugin does not fit this SGLang ({error!r}): use version 1.0.1"}
    # Only the first worker of a group replies.
    answers = dict(control_request_all_gather_object((get_parallel().tp_rank, own)))
    # With data-parallel attention, SGLang joins the groups' messages with a bar.
    return PluginWeightUpdateReqOutput(success=True, message=json.dumps(answers).replace("|", r"\u007c"))


def _answer(manager: Any, request: dict[str, Any]) -> dict[str, Any]:
    # A draft model keeps its weights: they decide the speed, not the samples.
    runner = manager.tp_worker.model_runner
    if "weights" in manager.offload_tags:
        # On a GPU, touching released memory would kill it.
        return {"error": "it is asleep: wake it first"}
    if rejection := runner.weight_updater.load_rejection(HANDLER):
        return {"error": rejection}
    manager.scheduler.wait_for_launched_forward()
    return answer(request, runner.model, partial(_load, runner.weight_updater))


def _load(updater: Any, tensors: Iterator[tuple[str, Tensor]]) -> None:
    """The steps of SGLang's own update, which unpacks quantized weights first and packs them again."""
    updater.begin_weight_update()
    try:
        is_loaded, message = updater.load_weights_from_distributed(tensors)
    finally:
        unfinished = updater.end_weight_update(run_post_load=False)
    if not is_loaded or unfinished:
        raise TransferError(unfinished if is_loaded else message)
