"""Makes SGLang apply the client's LoRA adapter as peft does, or refuse it. By itself, it skips what it cannot use."""

import math
from collections.abc import Callable, Iterator
from typing import Any

from sglang.srt.plugins.hook_registry import HookRegistry, HookType

ADAPTER_NAME = "rollout-adapter"
LORA_MANAGER = "sglang.srt.lora.lora_manager.LoRAManager"
CONTROLS = "sglang.srt.managers.tokenizer_control_mixin.TokenizerControlMixin"
# Those of peft's options that change the model's output, and that SGLang does not read.
IGNORED_OPTIONS = (
    *("rank_pattern", "alpha_pattern", "modules_to_save", "lora_bias", "layer_replication"),
    *("trainable_token_indices", "alora_invocation_tokens", "target_parameters"),
)
ADVICE = "It adapts q_proj and v_proj only together, k_proj only with both, and up_proj only with gate_proj"


def register() -> None:
    HookRegistry.register(f"{LORA_MANAGER}.load_lora_weights", _load_all_or_nothing, HookType.AROUND)
    HookRegistry.register(f"{CONTROLS}.unload_lora_adapter", _forget_folder, HookType.BEFORE)


def _load_all_or_nothing(load: Callable[[Any, Any], None], manager: Any, reference: Any) -> None:
    if reference.lora_name != ADAPTER_NAME:
        load(manager, reference)
        return
    try:
        load(manager, reference)
    except KeyError as error:
        raise ValueError(f"this adapter lacks {error}, which SGLang needs: change lora_targets. {ADVICE}") from error
    adapter = manager.loras.pop(reference.lora_id)
    config = adapter.config.hf_config
    options = [option for option in IGNORED_OPTIONS if config.get(option)]
    if config.get("bias", "none") != "none":
        options.append("bias")
    if options:
        raise ValueError(f"SGLang would ignore this adapter's {options[0]}: merge it into the model")
    if unused := sorted(set(_unused_targets(adapter, manager))):
        raise ValueError(f"SGLang would not adapt {', '.join(unused)} in this model: change lora_targets. {ADVICE}")
    if config.get("use_rslora"):
        adapter.scaling = config["lora_alpha"] / math.sqrt(config["r"])
    manager.loras[reference.lora_id] = adapter


def _unused_targets(adapter: Any, manager: Any) -> Iterator[str]:
    """The short names of the adapted layers that SGLang has not wrapped. It has fused those of both sides by now."""
    for layer, modules in zip(adapter.layers, manager.lora_modules, strict=True):
        wrapped = {name.rpartition(".")[2] for name in modules}
        for name in layer.weights:
            path = name.partition(".lora_")[0].split(".")
            # One module holds all the layers of the routed experts.
            if wrapped.isdisjoint({path[-1], "experts"} & set(path)):
                yield path[-1]


def _forget_folder(server: Any, request: Any, *_: object) -> None:
    """Otherwise a request that names the unloaded adapter would load it again, on top of newer weights."""
    if request.lora_name == ADAPTER_NAME:
        server.lora_ref_cache.pop(ADAPTER_NAME, None)
