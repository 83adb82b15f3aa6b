"""The training objective: the advantages and losses that a `TrainerSpec` selects, and their weighted sum."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from rollout.errors import require
from trainer_bridge.algorithms.advantages import gae, grpo, grpo_unnormalized, leave_one_out, whitening
from trainer_bridge.algorithms.losses import (
    clipped_policy_loss,
    clipped_value_loss,
    importance_weights,
    kl_estimate,
    row_weights,
)
from trainer_bridge.batch import Batch, Ragged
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
    """The sampled tokens of one microbatch, in the order of `members`, which are its rows in the batch."""

    members: list[int]

    def token_rows(self) -> Tensor:
        """Each token's row in the batch."""
        ...

    def to_device(self, tensor: Tensor) -> Tensor:
        """Copies a tensor from the CPU to the microbatch's device, without waiting for that."""
        ...

    def gather(self, flat: Tensor) -> Tensor:
        """This microbatch's entries of a tensor on the device, with one for each sampled token of the batch."""
        ...


class Estimates(NamedTuple):
    """For the sampled tokens of one row. There are `returns` only where a value head is trained."""

    advantages: Tensor
    returns: Tensor | None = None


class Targets(NamedTuple):
    """What stays fixed during a step. Each tensor is on the device, and has an entry for each sampled token.

    A row's `estimates` are computed when a microbatch needs them: keeping them would cost as much again.
    """

    rows: Ragged
    old_logprobs: Tensor
    old_values: Tensor | None
    reference_logprobs: Tensor | None
    estimates: Callable[[int], Estimates]


class Objective:
    def __init__(self, spec: TrainerSpec, advantage: Advantage | None, policy_loss: PolicyLoss | None) -> None:
        self._spec = spec
        self._advantage = advantage
        self._policy_loss = policy_loss or self._clipped
        self.needs_values = spec.algorithm == "ppo" and advantage is None

    def targets(self, rows: Ragged, old: Sequence[Tensor], reference_logprobs: Tensor | None) -> Targets:
        """Prepares a step's advantages and returns.

        `old` has the logprobs from before the step, and then any values. Unless `needs_values`, it may be filled later.
        """
        if self.needs_values:
            return Targets(rows, old[0], old[1], reference_logprobs, self._estimates_from_values(rows, old[1].cpu()))
        return Targets(rows, old[0], None, reference_logprobs, self._estimates_without_values(rows))

    def token_weights(self, rows: Ragged, members: list[int]) -> Tensor:
        """For each row, the loss weight of its tokens in the minibatch of `members`. Other rows get 0.

        They are normalised over the whole minibatch, so that no split into microbatches changes the result.
        """
        weights, episodes = torch.zeros(len(rows.batch)), rows.batch.episode_index[members]
        weights[members] = row_weights(rows.sampled_tokens[members], episodes, self._spec.average)
        return weights

    def terms(self, outputs: Tensor, targets: Targets, micro_batch: TokenSelection) -> dict[str, Tensor]:
        """Computes each token's "loss", and the per-token metrics that are reported with it.

        An idle worker has no tokens, and gets the same names, since the workers add up their metrics.
        """
        spec, rows = self._spec, targets.rows

        def joined(parts: Iterable[Tensor | None]) -> Tensor:
            return micro_batch.to_device(torch.cat([torch.zeros(0), *(part for part in parts if part is not None)]))

        def sampled(name: str) -> Tensor:
            return joined(rows.at_sampled(rows.row(name, row), row) for row in micro_batch.members)

        logprobs, values = outputs
        estimates = list(map(targets.estimates, micro_batch.members))
        old_logprobs, advantages = micro_batch.gather(targets.old_logprobs), joined(row.advantages for row in estimates)
        terms = {"entropy": -old_logprobs}
        if rows.has_teacher:
            terms["teacher_kl"] = old_logprobs - sampled("teacher_logprobs")
            advantages = advantages - spec.teacher_coef * terms["teacher_kl"]

        tokens = SampledTokens(logprobs, old_logprobs, advantages, micro_batch.to_device(micro_batch.token_rows()))
        unweighted = self._policy_loss(tokens) if len(logprobs) else logprobs
        require(
            isinstance(unweighted, Tensor) and unweighted.shape == logprobs.shape,
            "policy_loss must return a tensor with one loss for each token: the trainer averages them",
        )
        # The clip stays around the trainer's own old policy, however old the samples are.
        weights = importance_weights(old_logprobs, sampled("logprobs"), spec.correction, spec.correction_limit)
        change = (logprobs - old_logprobs).expm1()
        loss = weights * unweighted
        terms |= {
            "policy_loss": loss,
            "importance_weight": weights,
            "clip_fraction": (change < -spec.clip) | (change > (spec.clip_high or spec.clip)),
        }
        if targets.old_values is not None:
            old_values, returns = micro_batch.gather(targets.old_values), joined(row.returns for row in estimates)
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

    def _estimates_from_values(self, rows: Ragged, values: Tensor) -> Callable[[int], Estimates]:
        def raw(row: int) -> tuple[Tensor, Tensor]:
            turn_rewards = rows.row("turn_rewards", row).double()
            rewards = rows.at_sampled(turn_rewards, row)
            # What the turns were not given arrives with the last sampled token.
            rewards[-1:] += rows.batch.rewards_to_go[row] - turn_rewards.sum()
            return gae(rewards, values[rows.span(row)], self._spec.gamma, self._spec.gae_lambda)

        whiten = whitening(raw(row)[0] for row in range(len(rows.batch)))

        def estimates(row: int) -> Estimates:
            advantages, returns = raw(row)
            return Estimates(whiten(advantages), returns)

        return estimates

    def _estimates_without_values(self, rows: Ragged) -> Callable[[int], Estimates]:
        batch = rows.batch
        if self._advantage is None:
            advantages = GROUP_ADVANTAGES[self._spec.algorithm](batch.rewards, batch.group_index, batch.episode_index)
        else:
            advantages, shapes = self._advantage(batch), (tuple(batch.rewards.shape), rows.shape)
            require(
                isinstance(advantages, Tensor) and advantages.shape in shapes,
                f"advantage must return a tensor of shape {shapes[0]}, for the rows, or {shapes[1]}, for their tokens",
            )
        # A view, which repeats a row's number without taking memory.
        lines = advantages.detach().cpu().float().reshape(len(batch), -1).expand(rows.shape)
        return lambda row: Estimates(rows.at_sampled(lines[row], row))

    def _clipped(self, tokens: SampledTokens) -> Tensor:
        spec = self._spec
        return clipped_policy_loss(tokens.logprobs, tokens.old_logprobs, tokens.advantages, spec.clip, spec.clip_high)
