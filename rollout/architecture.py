"""What the embedded engine and the trainer, which both replace a transformers model's attention, know about it."""

from collections.abc import Mapping
from typing import Any

from rollout.errors import require


def has_plain_attention(model: Any) -> bool:
    """Whether tokens meet only in attention layers that can be replaced."""
    layer_types = set(getattr(model.config.get_text_config(), "layer_types", None) or ())
    return model.is_backend_compatible() and layer_types <= {"full_attention", "sliding_attention"}


def attention_window(module: Any, options: Mapping[str, Any]) -> int | None:
    """How far back an attention layer looks, given what it passes to its attention function."""
    require(
        options.get("softcap") is None and options.get("s_aux") is None,
        "the model has capped attention or attention sinks, which only vLLM and SGLang can serve",
    )
    if "sliding_window" in options:
        window: int | None = options["sliding_window"]
        return window
    # Some models put the window only in their masks.
    layer_types = getattr(module.config, "layer_types", None)
    slides = not layer_types or layer_types[module.layer_idx] == "sliding_attention"
    return getattr(module.config, "sliding_window", None) if slides else None
