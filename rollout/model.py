"""What the client knows about the model: its output width, and a tokenizer that loads on first use."""

import json
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np

from rollout.errors import InputError, require
from rollout.records import TokenIds

Messages = Sequence[Mapping[str, Any]]
Prompt = str | Messages | Sequence[int] | TokenIds


def read_model_config(model: str) -> dict[str, Any]:
    """The `config.json` of a folder or a hub model, read without the seconds that transformers needs."""
    try:
        path = Path(model, "config.json")
        if not Path(model).is_dir():
            from huggingface_hub import hf_hub_download

            path = Path(hf_hub_download(model, "config.json"))
        return dict(json.loads(path.read_bytes()))
    # The hub's errors share no base class.
    except Exception as error:
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        raise InputError(
            f"cannot read config.json of model {model!r} ({reason}): give a model's folder or its hub name"
        ) from error


class Model:
    """Its methods may block, so async code calls them in a thread."""

    def __init__(self, name: str) -> None:
        self.name = name
        config = read_model_config(name)
        # The output layer is often wider than the tokenizer, and its extra ids can be sampled.
        width = config.get("text_config", {}).get("vocab_size", config.get("vocab_size"))
        if not isinstance(width, int):
            raise InputError(f"config.json of model {name!r} has no vocab_size: is it a language model?")
        self.width = width
        valid_id: Any = Annotated[int, msgspec.Meta(ge=0, lt=width)]
        # A struct, because msgspec keeps what it has worked out about one.
        self._id_list: Any = msgspec.defstruct("IdList", [("ids", list[valid_id])], array_like=True)
        self._tokenizer: Any = None
        self._loading = threading.Lock()

    @property
    def tokenizer(self) -> Any:
        with self._loading:
            if self._tokenizer is None:
                self._tokenizer = load_tokenizer(self.name)
        return self._tokenizer

    @property
    def has_chat_template(self) -> bool:
        return bool(self.tokenizer.chat_template)

    def encode(self, prompt: str | Messages) -> TokenIds:
        """The ids of a string as it is, or of messages in the chat template."""
        text = prompt if isinstance(prompt, str) else self.render(prompt)
        return self.checked_ids(self.tokenizer.encode(text, add_special_tokens=False))

    def encode_task_prompt(self, prompt: str | Messages, system: str | None) -> TokenIds:
        """Text is a user message. For a model without a chat template, it is a document, with its start token."""
        if isinstance(prompt, str):
            if not self.has_chat_template:
                return self.checked_ids(self.tokenizer.encode(f"{system}\n\n{prompt}" if system else prompt))
            prompt = [{"role": "user", "content": prompt}]
        if system and prompt[0]["role"] != "system":
            prompt = [{"role": "system", "content": system}, *prompt]
        return self.encode(prompt)

    def render(self, messages: Messages) -> str:
        """The text of `messages` in the chat template, ready for the model's turn."""
        require(self.has_chat_template, f"{self.name} has no chat template: give its prompts as plain text")
        from jinja2 import TemplateError

        try:
            return str(self.tokenizer.apply_chat_template(list(messages), add_generation_prompt=True, tokenize=False))
        except (TemplateError, TypeError) as error:
            raise InputError(f"the chat template of {self.name} refuses these messages: {error}") from error

    def as_id_list(self, prompt: object) -> list[int] | None:
        """A copy of `prompt` if it is a list of valid ids. This is much quicker than a trip through an array."""
        try:
            return msgspec.convert([prompt], self._id_list).ids or None
        except msgspec.ValidationError:
            return None

    def checked_ids(self, token_ids: Sequence[int] | TokenIds) -> TokenIds:
        try:
            ids = np.asarray(token_ids)
        except ValueError:
            ids = np.asarray(None)
        require(ids.size, "the prompt is empty")
        require(
            ids.ndim == 1 and ids.dtype.kind in "iu",
            "a prompt is a string, a list of chat messages, or a flat list of integer token ids",
        )
        if ids.min() < 0 or ids.max() >= self.width:
            position = int(np.argmax((ids < 0) | (ids >= self.width)))
            raise InputError(
                f"the prompt has token id {ids[position]} at position {position}, "
                f"outside the {self.width} ids of {self.name}"
            )
        return ids.astype(np.int32)


def load_tokenizer(model: str) -> Any:
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(model)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot load the tokenizer of {model!r}: {error}") from error
    # The first call resets the padding and truncation that a tokenizer was saved with. After it, threads
    # can share the tokenizer, because nothing changes it.
    tokenizer.encode("a")
    return tokenizer
