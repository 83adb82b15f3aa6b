"""What the client knows about the model: its vocabulary size, and a tokenizer that loads on first use."""

import functools
import json
import os
import re
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np

from rollout.errors import InputError, TemplateError, require
from rollout.records import TokenIds

Messages = Sequence[Mapping[str, Any]]
Prompt = str | Messages | Sequence[int] | TokenIds
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
_KNOWN_CALLS = re.compile(r'<tool_call>|ipython|"name":.*"parameters":')


def prompt_messages(prompt: str | Messages, system: str | None) -> list[Any]:
    """A prompt as chat messages. Text becomes a user message, and `system` is added unless the prompt has one."""
    messages: list[Any] = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)
    return (
        [{"role": "system", "content": system}, *messages] if system and messages[0]["role"] != "system" else messages
    )


def is_jinja(text: str) -> bool:
    return "{%" in text or "{{" in text


def read_chat_template(template: str | os.PathLike[str]) -> str:
    """A template's text, or that of the file that it names."""
    if isinstance(template, str) and is_jinja(template):
        return template
    try:
        return Path(template).read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise InputError(f"chat_template is neither Jinja nor a readable file: {error}") from None


def is_adapter(folder: str | Path) -> bool:
    return Path(folder, ADAPTER_CONFIG).is_file() and not Path(folder, "config.json").exists()


def read_model_config(model: str) -> dict[str, Any]:
    """The `config.json` of a folder or a hub model, read without the seconds that transformers needs."""
    require(not is_adapter(model), f"{model} holds a LoRA adapter, not a model: merge it, with peft's merge_and_unload")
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
    """A model's config, tokenizer and chat template. Its methods may block, so async code calls them in a thread."""

    def __init__(self, name: str, chat_template: str | None = None) -> None:
        self.name = name
        self._chat_template = chat_template
        self._reads_tools = False
        config = read_model_config(name)
        # The output layer is often wider than the tokenizer, and its extra ids can be sampled.
        vocab_size = config.get("text_config", {}).get("vocab_size", config.get("vocab_size"))
        if not isinstance(vocab_size, int):
            raise InputError(f"config.json of model {name!r} has no vocab_size: is it a language model?")
        self.vocab_size = vocab_size
        valid_id: Any = Annotated[int, msgspec.Meta(ge=0, lt=vocab_size)]
        # A struct, because msgspec keeps what it has worked out about one.
        self._id_list: Any = msgspec.defstruct("IdList", [("ids", list[valid_id])], array_like=True)
        self._tokenizer: Any = None
        self._loading = threading.Lock()

    @property
    def tokenizer(self) -> Any:
        with self._loading:
            if self._tokenizer is None:
                self._tokenizer = load_tokenizer(self.name)
                if self._chat_template:
                    self._tokenizer.chat_template = self._chat_template
        return self._tokenizer

    @property
    def has_chat_template(self) -> bool:
        return bool(self.tokenizer.chat_template)

    @property
    def template(self) -> str:
        return str(self.tokenizer.chat_template)

    @functools.cached_property
    def special_tokens(self) -> dict[str, int]:
        return {token.content: index for index, token in self.tokenizer.added_tokens_decoder.items() if token.special}

    @functools.cached_property
    def special_ids(self) -> frozenset[int]:
        return frozenset(self.special_tokens.values())

    def encode(self, prompt: str | Messages) -> TokenIds:
        """The ids of a string as it is, or of messages in the chat template."""
        text = prompt if isinstance(prompt, str) else self.render(prompt)
        return self.checked_ids(self.tokenizer.encode(text, add_special_tokens=False))

    def encode_task_prompt(self, prompt: str | Messages, system: str | None) -> TokenIds:
        """The ids of a task's prompt. Text is a user message or, without a chat template, a document."""
        if isinstance(prompt, str) and not self.has_chat_template:
            return self.checked_ids(self.tokenizer.encode(f"{system}\n\n{prompt}" if system else prompt))
        return self.encode(prompt_messages(prompt, system))

    def render(self, messages: Messages, tools: list[dict[str, Any]] | None = None) -> str:
        """The text of `messages` in the chat template, ready for the model's turn."""
        if not self.has_chat_template:
            raise TemplateError(f"{self.name} has no chat template: pass a chat_template, or give prompts as text")
        text = self._render(messages, tools)
        if tools and not self._reads_tools:
            if text == self._render(messages, None):
                raise TemplateError(
                    f"the chat template of {self.name} ignores tools, so the model would never see them: "
                    "pass a chat_template that lists them"
                )
            if not (getattr(self.tokenizer, "response_template", None) or _KNOWN_CALLS.search(self.template)):
                raise TemplateError(
                    f"the tool calls of {self.name} cannot be read: give its tokenizer a response_template "
                    "(with transformers 5.17 or newer), or pass a chat_template that asks for <tool_call> "
                    "or for Llama 3's JSON"
                )
            self._reads_tools = True
        return text

    def _render(self, messages: Messages, tools: list[dict[str, Any]] | None) -> str:
        import jinja2

        try:
            return str(
                self.tokenizer.apply_chat_template(
                    list(messages), tools=tools, add_generation_prompt=True, tokenize=False
                )
            )
        except (jinja2.TemplateError, TypeError) as error:
            raise TemplateError(f"the chat template of {self.name} refuses these messages: {error}") from error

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
        if ids.min() < 0 or ids.max() >= self.vocab_size:
            position = int(np.argmax((ids < 0) | (ids >= self.vocab_size)))
            raise InputError(
                f"the prompt has token id {ids[position]} at position {position}, "
                f"outside the {self.vocab_size} ids of {self.name}"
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
