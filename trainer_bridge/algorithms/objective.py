"""The training objective: the advantages and losses that a `TrainerSpec` selects, and their weighted sum."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from rollout.errors import require
from trainer_bridge.algorithms.advantages import gae, grpo, grpo_unnormalized, leave_one_out, whiten
from trainer_bridge.algorithms.losses import (
    clipped_policy_loss,
    clipped_value_loss,
    importance_weights,
    kl_estimate,
    row_weights,
)
from trainer_bridge.batch import Batch
from trainer_bridge.spec import TrainerSpec

GROUP_ADVANTAGES = {"grpo": grpo, "grpo_unnormalized": grpo_unnormalized, "rloo": leave_one_out}


class SampledTokens(NamedTuple):
    """The input of a policy loss: an entry for each sampled token of whole rows. Only `logprobs` has a gradient."""

    logprobs: Tensor
    old_logprobs: Tensor
    advantages: Tensor
    rows: Tensor


# Gives one number for each row, or for each position.
Advantage = Callable[[Batch], Tensor]
# Gives one number for each token.
PolicyLoss = Callable[[SampledTokens], Tensor]


class TokenSelection(Protocol):
    """The sampled tokens of one microbatch. `rows` has each token's row in the batch."""

    rows: Tensor

    def gather(self, per_token: Tensor) -> Tensor:
        """This microbatch's entries of a tensor that is shaped like the batch."""
        ...


class Targets(NamedTuple):
    """The tensors that stay fixed during a step, shaped like the batch."""

    batch: Batch
    old_logprobs: Tensor
    old_values: Tensor
    advantages: Tensor
    returns: Tensor | None
    reference_logprobs: Tensor | None


class Objective:
    def __init__(self, spec: TrainerSpec, advantage: Advantage | None, policy_loss: PolicyLoss | None) -> None:
        self._spec = spec
        self._advantage = advantage
        self._policy_loss = policy_loss or self._clipped
        self.needs_values = spec.algorithm == "ppo" and advantage is None

    def targets(self, batch: Batch, old: Tensor, reference_logprobs: Tensor | None) -> Targets:
        """Computes a step's advantages and returns.

        `old` has the logprobs and values from before the step. Unless `needs_values`, it may be filled later.
        """
        spec, mask = self._spec, batch.loss_mask
        returns = None
        if self.needs_values:
            raw, returns = gae(batch.rewards_to_go, old[1], mask, spec.gamma, spec.gae_lambda, batch.turn_rewards)
            advantages = whiten(raw, mask)
        else:
            advantages = self._advantages_without_values(batch).expand(mask.shape)
        return Targets(batch, old[0], old[1], advantages, returns, reference_logprobs)

    def token_weights(self, batch: Batch, rows: list[int]) -> Tensor:
        """Each token's loss weight in the minibatch of `rows`. Other rows get 0.

        They are normalised over the whole minibatch, so that no split into microbatches changes the result.
        """
        weights = torch.zeros(len(batch))
        weights[rows] = row_weights(batch.loss_mask[rows].sum(1), batch.episode_index[rows], self._spec.average)
        return weights[:, None].expand(batch.loss_mask.shape)

    def terms(self, outputs: Tensor, targets: Targets, micro_batch: TokenSelection) -> dict[str, Tensor]:
        """Computes each token's "loss", and the per-token metrics that are reported with it."""
        spec, batch = self._spec, targets.batch
        logprobs, values = outputs
        old_logprobs, advantages = micro_batch.gather(targets.old_logprobs), micro_batch.gather(targets.advantages)
        terms = {"entropy": -old_logprobs}
        if batch.teacher_logprobs is not None:
            terms["teacher_kl"] = old_logprobs - micro_batch.gather(batch.teacher_logprobs)
            advantages = advantages - spec.teacher_coef * terms["teacher_kl"]

        unweighted = self._policy_loss(
            SampledTokens(logprobs, old_logprobs, advantages, micro_batch.rows.to(logprobs.device))
        )
        require(
            isinstance(unweighted, Tensor) and unweighted.shape == logprobs.shape,
            "policy_loss must return a tensor with one loss for each token: the trainer averages them",
        )
        # The clip stays around the trainer's own old policy, however old the samples are.
        weights = importance_weights(
            old_logprobs, micro_batch.gather(batch.logprobs), spec.correction, spec.correction_limit
        )
        change = (logprobs - old_logprobs).expm1()
        loss = weights * unweighted
        terms |= {
            "policy_loss": loss,
            "importance_weight": weights,
            "clip_fraction": (change < -spec.clip) | (change > (spec.clip_high or spec.clip)),
        }
        if targets.returns is not None:
            old_values, returns = micro_batch.gather(targets.old_values), micro_batch.gather(targets.returns)
            terms["value_loss"] = clipped_value_loss(values, old_values, returns, spec.value_clip)
            loss = loss + spec.value_coef * terms["value_loss"]
        if targets.reference_logprobs is not None:
            reference = micro_batch.gather(targets.reference_logprobs)
            terms["kl"] = kl_estimate(logprobs, reference)
            # Of the policy that sampled, and without the heavy tail of the estimate above.
            terms["sampled_kl"] = old_logprobs - reference
            if spec.kl_coef:
                loss = loss + spec.kl_coef * terms["kl"]
        return {"loss": loss, **terms}

    def _advantages_without_values(self, batch: Batch) -> Tensor:
        if self._advantage is None:
            built_in = GROUP_ADVANTAGES[self._spec.algorithm]
            return built_in(batch.rewards, batch.group_index, batch.episode_index)[:, None]
        advantages, shapes = self._advantage(batch), (tuple(batch.rewards.shape), tuple(batch.loss_mask.shape))
        require(
            isinstance(advantages, Tensor) and advantages.shape in shapes,
            f"advantage must return a tensor of shape {shapes[0]}, for the rows, or {shapes[1]}, for their tokens",
        )
        return advantages.detach().float().reshape(len(batch), -1)

    def _clipped(self, tokens: SampledTokens) -> Tensor:
        spec = self._spec
        return clipped_policy_loss(tokens.logprobs, tokens.old_logprobs, tokens.advantages, spec.clip, spec.clip_high)
