"""Lets SGLang's own models and its LoRA layers run on a CPU that has none of its kernels."""

import os
from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.plugins.hook_registry import HookRegistry, HookType
from torch.overrides import TorchFunctionMode


def register() -> None:
    if not os.environ.get("ROLLOUT_SGLANG_CPU_ADAPTERS"):
        return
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
