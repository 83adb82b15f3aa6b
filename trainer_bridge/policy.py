"""A language model with a value head, which gives logprobs without forming a sequence's logits."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM

from rollout.errors import InputError
from trainer_bridge.logprobs import chunked_logprobs


def read_model(model: str | Path) -> Any:
    """In float32: steps of RL's size vanish when they are added to half-precision weights."""
    loaded, report = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32, output_loading_info=True)
    # transformers would fill them with random numbers.
    if missing := sorted(report["missing_keys"]):
        raise InputError(f"{model} lacks {len(missing)} of the model's weights, such as {missing[0]}")
    # Dropout stays off, or logprobs would differ from the engine's and between epochs.
    return loaded.eval()


class Policy(nn.Module):
    def __init__(self, model: Any, compute_dtype: torch.dtype) -> None:
        super().__init__()
        self.model = model
        config = model.config.get_text_config()
        self.value_head = nn.Linear(model.get_output_embeddings().in_features, 1)
        nn.init.zeros_(self.value_head.weight)
        nn.init.zeros_(self.value_head.bias)
        self._compute_dtype = compute_dtype
        self._softcap = getattr(config, "final_logit_softcapping", None)
        self._logit_scale = (getattr(config, "logit_scale", None) or 1) / getattr(config, "logits_scaling", 1)

    def forward(self, token_ids: Tensor, mask: Tensor, temperatures: Tensor) -> tuple[Tensor, Tensor]:
        """For each token in `mask`, in row order: its logprob, and the value of the state before it.

        Rows are padded on the right, where causal attention never looks, so no attention mask is needed.
        """
        dtype, rows = self._compute_dtype, mask.nonzero()[:, 0]
        with torch.autocast(token_ids.device.type, dtype, enabled=dtype != torch.float32):
            states = self.model.base_model(input_ids=token_ids[:, :-1], use_cache=False).last_hidden_state
        hidden = states[mask[:, 1:]]
        head = self.model.get_output_embeddings()
        logprobs = chunked_logprobs(
            hidden.to(dtype),
            head.weight,
            token_ids[mask],
            temperatures[rows] / self._logit_scale,
            bias=head.bias,
            softcap=self._softcap,
        )
        return logprobs, self.value_head(hidden.float())[:, 0]

    @torch.no_grad()
    def require_own_logprobs(self) -> None:
        """`forward` bypasses the model's own head, so it is compared with that once."""
        device = self.value_head.weight.device
        token_ids = torch.arange(8, device=device)[None] % self.model.get_output_embeddings().out_features
        own = self.model(input_ids=token_ids, use_cache=False).logits[0, :-1].log_softmax(-1)
        dtype, self._compute_dtype = self._compute_dtype, torch.float32
        mask = torch.arange(8, device=device)[None] > 0
        ours, _ = self(token_ids, mask, torch.ones(1, device=device))
        self._compute_dtype = dtype
        if not torch.allclose(ours, own.gather(1, token_ids[0, 1:, None])[:, 0], atol=1e-3):
            raise InputError(
                f"{type(self.model).__name__} changes its logits in a way that this trainer does not know: "
                "train it with your own Trainer"
            )
