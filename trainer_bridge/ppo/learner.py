"""One training step: its minibatches, their passes, and an optimizer step for each."""

import random
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rollout.errors import require
from rollout.sampling import derive_seed
from trainer_bridge.algorithms.objective import Objective, Targets
from trainer_bridge.batch import Batch, Ragged
from trainer_bridge.ppo.lora import Adapter
from trainer_bridge.ppo.micro_batches import MicroBatch, Minibatch
from trainer_bridge.ppo.optimizer import Optimizer
from trainer_bridge.ppo.policy import Policy, PolicyOutput
from trainer_bridge.ppo.worker_group import WorkerGroup
from trainer_bridge.spec import TrainerSpec
from trainer_bridge.trainer import StepResult, ragged_result


class Learner:
    """Takes the steps of one worker. The `reference` for the KL is another model, or an adapter to disable."""

    def __init__(
        self,
        spec: TrainerSpec,
        policy: Policy,
        objective: Objective,
        optimizer: Optimizer,
        worker_group: WorkerGroup,
        reference: Policy | Adapter | None,
    ) -> None:
        self._spec = spec
        self._policy = policy
        self._objective = objective
        self._optimizer = optimizer
        self._worker_group = worker_group
        self._reference = reference
        self._tracks_kl = bool(spec.kl_coef or spec.track_kl)
        self._steps = 0

    def step(self, batch: Batch) -> StepResult:
        require(bool((batch.temperatures > 0).all()), "greedy samples cannot be trained on: raise the temperature")
        rows = Ragged(batch.to("cpu"))
        self._policy.check_length(max(map(len, rows.masks)))
        first, *later = (self._minibatch(rows, members) for members in self._draw_minibatches(rows.batch))
        others = self._minibatch(rows, sorted(set(range(len(batch))) - set(first.members))).micro_batches
        reference = self._reference_logprobs(rows, [*first.micro_batches, *others]) if self._tracks_kl else None
        choices = self._expert_choices(first)
        # The first minibatch sees the old weights anyway, so its forward passes also give its old logprobs.
        if self._objective.needs_values:
            # But GAE needs every value before the first gradient, and only one microbatch's graph is kept.
            old = [rows.zeros(), rows.zeros()]
            self._evaluate(self._policy, [*first.micro_batches[1:], *others], old)
            first.micro_batches[0].scatter(first_outputs := first.micro_batches[0].run(self._policy), old)
            for flat in old:
                self._worker_group.all_reduce(flat)
            targets = self._objective.targets(rows, old, reference)
            results = [self._update(first, targets, choices, first_outputs=first_outputs)]
        else:
            old = [rows.zeros()]
            self._evaluate(self._policy, others, old)
            targets = self._objective.targets(rows, old, reference)
            results = [self._update(first, targets, choices, record_in=old)]
            self._worker_group.all_reduce(old[0])
        results += [self._update(minibatch, targets, self._expert_choices(minibatch)) for minibatch in later]
        self._steps += 1
        metrics = {name: float(np.mean([result[name] for result in results])) for name in results[0]}
        return ragged_result(rows, old[0], metrics)

    def state(self) -> dict[str, Any]:
        """What later steps depend on, besides the weights and the optimizer, as JSON values."""
        return {"steps": self._steps}

    def load_state(self, state: Mapping[str, Any]) -> None:
        self._steps = state["steps"]

    def _draw_minibatches(self, batch: Batch) -> Iterator[list[int]]:
        """Yields the rows of each minibatch of each epoch.

        An episode's rows stay together, and so do a group's episodes where they can, for their shared prompt.
        """
        groups: dict[int, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
        for row, (group, episode) in enumerate(torch.stack([batch.group_index, batch.episode_index], 1).tolist()):
            groups[group][episode].append(row)
        generator = random.Random(derive_seed(self._spec.seed, "minibatches", self._steps))
        for _ in range(self._spec.epochs):
            shuffled = generator.sample(list(groups.values()), len(groups))
            episodes = [rows for group in shuffled for rows in group.values()]
            for chunk in np.array_split(np.arange(len(episodes)), min(self._spec.minibatches, len(episodes))):
                yield [row for episode in chunk for row in episodes[episode]]

    def _minibatch(self, rows: Ragged, members: list[int]) -> Minibatch:
        return Minibatch(rows, members, self._spec, self._worker_group, self._policy.packs)

    @torch.no_grad()
    def _evaluate(self, policy: Policy, micro_batches: Sequence[MicroBatch], outputs: Sequence[Tensor]) -> None:
        """Fills in the logprobs of this worker's `micro_batches`, and their values if there are two `outputs`."""
        for micro_batch in micro_batches:
            micro_batch.scatter(micro_batch.run(policy), outputs)

    def _reference_logprobs(self, rows: Ragged, micro_batches: Sequence[MicroBatch]) -> Tensor:
        logprobs = rows.zeros()
        with self._reference.disabled() if isinstance(self._reference, Adapter) else nullcontext():
            policy = self._reference if isinstance(self._reference, Policy) else self._policy
            self._evaluate(policy, micro_batches, [logprobs])
        self._worker_group.all_reduce(logprobs)
        return logprobs

    @torch.no_grad()
    def _expert_choices(self, minibatch: Minibatch) -> Tensor | None:
        """How often the whole minibatch chooses each expert, if there is a balance loss.

        It takes a pass of its own. Each microbatch's own choices would make the loss depend on how rows are split.
        """
        if not self._policy.balance:
            return None
        routings = (micro_batch.run(self._policy).routing for micro_batch in minibatch.micro_batches)
        choices = torch.stack([routing.choices for routing in routings if routing]).sum(0)
        self._worker_group.all_reduce(choices)
        return choices

    def _update(
        self,
        minibatch: Minibatch,
        targets: Targets,
        expert_choices: Tensor | None,
        first_outputs: PolicyOutput | None = None,
        record_in: Sequence[Tensor] = (),
    ) -> dict[str, float]:
        """Takes one optimizer step on the minibatch's mean loss, however its rows are split up."""
        token_weights = self._objective.token_weights(targets.rows, minibatch.members)
        means: dict[str, float] = defaultdict(float)
        try:
            for index, micro_batch in enumerate(minibatch.micro_batches):
                outputs = micro_batch.run(self._policy) if index or first_outputs is None else first_outputs
                if record_in:
                    micro_batch.scatter(outputs, record_in)
                token_rows = micro_batch.token_rows()
                terms = (
                    self._objective.terms(outputs.per_token, targets, micro_batch)
                    if len(token_rows)
                    else {"loss": outputs.per_token[0]}
                )
                weights = token_weights[token_rows].to(micro_batch.device)
                loss = (terms["loss"] * weights).sum()
                if (balance := self._policy.balance) and outputs.routing and expert_choices is not None:
                    imbalance = balance.loss(outputs.routing.probabilities, expert_choices)
                    loss = loss + balance.coef * imbalance
                    means["balance_loss"] += float(imbalance.detach())
                    means["loss"] += balance.coef * float(imbalance.detach())
                self._worker_group.backward(loss)
                for name, term in terms.items():
                    means[name] += float((term.detach() * weights).sum())
            return (
                self._worker_group.sum_metrics(dict(means))
                | self._optimizer.step(self._steps + 1)
                | minibatch.metrics()
            )
        finally:
            self._policy.zero_grad()
