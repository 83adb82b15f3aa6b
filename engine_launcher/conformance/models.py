"""Tiny random models with a real tokenizer, and the transformers forward pass that engines are compared with."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from rollout.records import Logprobs

# Larger than the tokenizer's vocabulary, as in real models.
VOCAB_SIZE = 384
CONTEXT = 256
END = 2
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
CORPUS = "one two three four five six seven eight nine ten what is the number user assistant system reply with only"


def build_tokenizer(chat_template: str | None = CHATML, corpus: str = CORPUS) -> Any:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCAB_SIZE - 8,
        special_tokens=["<|pad|>", "<|im_start|>", "<|im_end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([corpus, " " + corpus], trainer)
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<|im_end|>", pad_token="<|pad|>", chat_template=chat_template
    )


def build_model(
    folder: Path, seed: int = 0, model_type: str = "llama", chat_template: str | None = CHATML, **changes: Any
) -> str:
    settings = {
        "vocab_size": VOCAB_SIZE,
        "hidden_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "max_position_embeddings": CONTEXT,
        # Large enough that a token's logprob depends clearly on its context.
        "initializer_range": 0.15,
        "tie_word_embeddings": True,
        "bos_token_id": 1,
        "eos_token_id": END,
        "pad_token_id": 0,
    }
    if model_type != "gpt2":
        settings |= {"intermediate_size": 128, "num_key_value_heads": 2, "head_dim": 32}
    torch.manual_seed(seed)
    AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **settings | changes)).save_pretrained(folder)
    build_tokenizer(chat_template).save_pretrained(folder)
    return str(folder)


class Reference:
    """Reference logprobs from a float32 transformers forward pass."""

    def __init__(self, folder: str | Path) -> None:
        self.model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()

    @torch.no_grad()
    def distributions(self, token_ids: Iterable[int], temperature: float = 1.0) -> Tensor:
        logits: Tensor = self.model(torch.tensor([list(map(int, token_ids))])).logits[0]
        return (logits / temperature).log_softmax(-1)

    def __call__(self, token_ids: Iterable[int], temperature: float = 1.0) -> Logprobs:
        """The logprob of each token after the first."""
        ids = list(map(int, token_ids))
        return self.distributions(ids, temperature)[:-1].gather(1, torch.tensor(ids[1:])[:, None])[:, 0].numpy()

    def of_reply(self, prompt: list[int], token_ids: Iterable[int], temperature: float = 1.0) -> Logprobs:
        return self([*prompt, *token_ids], temperature)[len(prompt) - 1 :]
