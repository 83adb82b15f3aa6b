"""A Hugging Face sequence classifier as a reward. Episodes that finish together are scored in one batch."""

import asyncio
import threading
from collections import deque
from concurrent.futures import Future
from typing import Any

import torch
from transformers import AutoModelForSequenceClassification

from rollout.chat.messages import prompt_messages, read_messages
from rollout.chat.special_tokens import SpecialTokens
from rollout.errors import InputError, RewardError, require, suggest
from rollout.model import Model
from rollout.records import Completion, Conversation, Task
from rollout.tasks.prompts import find_prompt
from rollout.threads import off_loop
from rollout.transformers_models import read_config, require_auto_class


class RewardModel:
    """Scores a completion with the model's one output or, for a classifier, the probability of `label`.

    A model with a chat template reads the conversation. Any other reads the prompt's text followed by the reply,
    or with `include_prompt=False` the reply alone. `trust_remote_code` runs the code that comes with the model.
    """

    def __init__(
        self,
        model: str,
        *,
        label: str | None = None,
        include_prompt: bool = True,
        prompt_field: str | None = None,
        batch_size: int = 32,
        device: str = "cpu",
        trust_remote_code: bool = False,
    ) -> None:
        require(batch_size >= 1, f"batch_size must be at least 1, not {batch_size}")
        self.fixed_settings = {
            "model": model,
            "label": label,
            "include_prompt": include_prompt,
            "prompt_field": prompt_field,
        }
        auto, dtype = AutoModelForSequenceClassification, torch.float32 if device == "cpu" else torch.bfloat16
        try:
            loaded, report = auto.from_pretrained(
                model, dtype=dtype, output_loading_info=True, trust_remote_code=trust_remote_code
            )
        except (OSError, ValueError) as error:
            require_auto_class(model, read_config(model, trust_remote_code), auto, trust_remote_code)
            raise InputError(f"cannot load the reward model {model}: {error}") from error
        self._tokens = SpecialTokens(vocabulary := Model(model, trust_remote_code=trust_remote_code))
        self._tokenizer = vocabulary.tokenizer
        # A reply must not forge the tokens that frame it. With a template, escaping sees to that.
        self._tokenizer.split_special_tokens = not (include_prompt and self._tokenizer.chat_template)
        # The first call applies that setting. After it, threads can share the tokenizer.
        self._tokenizer.encode("a")
        if missing := sorted(report["missing_keys"]):
            raise InputError(f"{model} is not a reward model or a classifier: it lacks {missing[0]}")
        self._model = loaded.to(device).eval()
        self._label = _label_index(model, loaded.config, label)
        self._max_length = min(
            self._tokenizer.model_max_length, getattr(loaded.config.get_text_config(), "max_position_embeddings", 2**31)
        )
        self._include_prompt, self._prompt_field = include_prompt, prompt_field
        # A causal model finds each row's end by its padding, so without a padding token it takes one at a time.
        self._pad_id = loaded.config.get_text_config().pad_token_id
        self._batch_size = 1 if self._pad_id is None else batch_size
        self._waiting: deque[tuple[list[int], Future[float]]] = deque()
        self._lock = threading.Lock()
        self._working = False

    async def __call__(self, task: Task, completion: Completion) -> float:
        token_ids = await off_loop(self._encode, task, completion)
        if len(token_ids) > self._max_length:
            raise RewardError(f"the text has {len(token_ids)} tokens, and the reward model takes {self._max_length}")
        score: Future[float] = Future()
        with self._lock:
            self._waiting.append((token_ids, score))
            if not self._working:
                self._working = True
                threading.Thread(target=self._work, daemon=True).start()
        return await asyncio.wrap_future(score)

    def _encode(self, task: Task, completion: Completion) -> list[int]:
        if not self._include_prompt:
            return list(self._tokenizer.encode(completion.answer))
        if isinstance(completion, Conversation):
            prompt: Any = completion.messages
            messages = [
                {key: value for key, value in message.items() if key != "reasoning_content"} for message in prompt
            ]
        else:
            prompt = find_prompt(task, self._prompt_field)
            messages = [
                *read_messages(prompt_messages(prompt, None)),
                {"role": "assistant", "content": completion.answer},
            ]
        if self._tokenizer.chat_template:
            text = self._tokenizer.apply_chat_template(self._tokens.escape(messages), tokenize=False)
            return list(self._tokens.encode(text).tolist())
        separator = "" if isinstance(prompt, str) else "\n"
        return list(self._tokenizer.encode(separator.join(message["content"] for message in messages)))

    def _work(self) -> None:
        while True:
            with self._lock:
                batch = [self._waiting.popleft() for _ in range(min(self._batch_size, len(self._waiting)))]
                if not batch:
                    self._working = False
                    return
            if batch := [entry for entry in batch if entry[1].set_running_or_notify_cancel()]:
                try:
                    scores = self._score([token_ids for token_ids, _ in batch])
                except Exception as error:
                    for _, result in batch:
                        result.set_exception(error)
                else:
                    for (_, result), score in zip(batch, scores, strict=True):
                        result.set_result(score)

    @torch.no_grad()
    def _score(self, rows: list[list[int]]) -> list[float]:
        longest, device = max(map(len, rows)), self._model.device
        token_ids = torch.tensor([row + [self._pad_id] * (longest - len(row)) for row in rows], device=device)
        mask = torch.tensor([[1] * len(row) + [0] * (longest - len(row)) for row in rows], device=device)
        logits = self._model(input_ids=token_ids, attention_mask=mask).logits.float()
        return list((logits[:, 0] if self._label is None else logits.softmax(-1)[:, self._label]).tolist())


def _label_index(model: str, config: Any, label: str | None) -> int | None:
    labels = {name: int(index) for index, name in config.id2label.items()}
    if config.num_labels == 1 and label is None:
        return None
    require(label is not None, f"{model} is a classifier: name the label to reward, one of {', '.join(labels)}")
    require(config.num_labels > 1, f"{model} has one output, and so takes no label")
    require(label in labels, f"{model} has no label {label!r}. {suggest(str(label), labels)}")
    return labels[str(label)]
