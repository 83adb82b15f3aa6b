"""Lets SGLang sleep, and run its own models and LoRA layers, on a CPU that has none of its kernels."""

import os
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from sglang.srt.plugins.hook_registry import HookRegistry, HookType
from torch.overrides import TorchFunctionMode

MANAGERS = "sglang.srt.managers"
UPDATER = f"{MANAGERS}.scheduler_components.weight_updater.SchedulerWeightUpdaterManager"


def register() -> None:
    needs = os.environ.get("ROLLOUT_SGLANG_CPU", "").split(",")
    if "sleep" in needs:
        HookRegistry.register(f"{UPDATER}.release_memory_occupation", _call_on_cpu, HookType.AROUND)
        HookRegistry.register(f"{MANAGERS}.scheduler.Scheduler.get_internal_state", _advertise_sleep, HookType.AFTER)
    if "adapters" in needs:
        _allow_adapters()


def _call_on_cpu(method: Callable[..., Any], *arguments: Any) -> Any:
    """It waits for the accelerator that torch was built for, and dies if there is none."""
    with mock.patch.object(torch, "get_device_module", return_value=torch.cpu):
        return method(*arguments)


def _advertise_sleep(reply: Any, *_: object) -> None:
    reply.internal_state["rollout_sleeps_on_cpu"] = True


def _allow_adapters() -> None:
    from sglang.srt.layers.rotary_embedding import base

    # Otherwise it imports a kernel from vLLM, which a CPU never calls.
    base._is_cpu = True
    for method in ("__init__", "prepare_lora_batch"):
        HookRegistry.register(f"sglang.srt.lora.lora_manager.LoRAManager.{method}", _call_unpinned, HookType.AROUND)


def _call_unpinned(method: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    """The LoRA layers ask for pinned memory on any device, and torch has none without an accelerator."""
    with _Unpinned():
        return method(*arguments, **keywords)


class _Unpinned(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.Tensor.pin_memory:
            return args[0]
        return function(*args, **{name: value for name, value in (kwargs or {}).items() if name != "pin_memory"})
