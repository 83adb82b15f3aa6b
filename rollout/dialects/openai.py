"""Routes that OpenAI-style servers share."""

from pathlib import Path

import msgspec

from rollout.dialects.http import Link
from rollout.errors import RefusedError

# The name under which an engine serves the client's LoRA adapter.
ADAPTER_NAME = "rollout-adapter"


class ModelCard(msgspec.Struct):
    id: str
    root: str | None = None
    max_model_len: int | None = None

    @property
    def source(self) -> str:
        """The tokenizer's folder or hub name. `id` may be an alias, and `root` may be a folder on another machine."""
        root = Path(self.root or self.id)
        return self.id if root.is_absolute() and not root.is_dir() else str(root)


class _ModelList(msgspec.Struct):
    data: list[ModelCard]


async def read_model_cards(link: Link) -> list[ModelCard]:
    """Reads `/v1/models`: the model's card, and then those of its adapters."""
    models = await link.get("/v1/models", _ModelList)
    return models.data if models else []


def lists_adapter(cards: list[ModelCard]) -> bool:
    return any(card.id == ADAPTER_NAME for card in cards)


async def tokenize(link: Link, text: str) -> list[int] | None:
    try:
        reply = await link.post("/tokenize", {"prompt": text, "add_special_tokens": False})
    except RefusedError:
        return None
    return reply.get("tokens") if isinstance(reply, dict) else None
