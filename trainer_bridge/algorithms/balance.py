"""The loss that spreads tokens evenly over a mixture of experts, as in the Switch Transformer and in transformers."""

import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

log = logging.getLogger(__name__)


class Routing(NamedTuple):
    """For each expert, summed over tokens and layers: how often it was chosen, and its probability."""

    choices: Tensor
    probabilities: Tensor


class RouterBalance(NamedTuple):
    coef: float
    experts_per_token: int

    def routing(self, router_logits: Sequence[Tensor], counts: Tensor) -> Routing:
        """Sums each layer's logits, shaped [positions, experts]. A position stands for `counts` tokens."""
        choices, probabilities = [], []
        for logits in router_logits:
            shares = logits.float().reshape(len(counts), -1).softmax(-1)
            chosen = torch.zeros_like(shares).scatter_(1, shares.topk(self.experts_per_token).indices, 1)
            choices.append(counts @ chosen)
            probabilities.append(counts @ shares)
        return Routing(torch.stack(choices).sum(0), torch.stack(probabilities).sum(0))

    def loss(self, probabilities: Tensor, all_choices: Tensor) -> Tensor:
        """One microbatch's part of the loss, given the choices of its whole minibatch. The parts add up."""
        tokens = all_choices.sum() / self.experts_per_token
        return len(all_choices) * (all_choices / tokens) @ (probabilities / tokens)


def balance_for(config: Any) -> RouterBalance | None:
    """The balance loss that a model's config asks for, with `output_router_logits` and `router_aux_loss_coef`."""
    text = config.get_text_config()
    if not any(getattr(section, "output_router_logits", False) for section in (config, text)):
        return None
    coef, experts_per_token = getattr(text, "router_aux_loss_coef", None), getattr(text, "num_experts_per_tok", None)
    if coef is None or experts_per_token is None:
        log.warning(
            "The model's config sets output_router_logits, but gets no balance loss: "
            "that also needs router_aux_loss_coef and num_experts_per_tok"
        )
        return None
    return RouterBalance(coef, experts_per_token) if coef else None
