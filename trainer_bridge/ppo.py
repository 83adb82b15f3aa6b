"""The built-in trainer: PPO, or GRPO through the same steps with other advantages."""

import copy
import json
import random
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import Tensor

from rollout.errors import RolloutError, require
from rollout.model import load_tokenizer
from trainer_bridge.advantages import gae, grpo, whiten
from trainer_bridge.batch import Batch
from trainer_bridge.losses import clipped_policy_loss, clipped_value_loss, importance_weights, kl_estimate
from trainer_bridge.micro_batches import MicroBatch, split_by_tokens
from trainer_bridge.optimizer_files import load_optimizer, save_optimizer
from trainer_bridge.policy import Policy, read_model
from trainer_bridge.spec import TrainerSpec
from trainer_bridge.trainer import StepResult

# In a folder of its own, because engines load every safetensors file that lies beside the model's.
VALUE_HEAD_FILE = "value_head/weights.safetensors"
OPTIMIZER_FILE = "trainer/optimizer.safetensors"
RANDOM_FILE = "trainer/random.json"


class Targets(NamedTuple):
    """What stays fixed during a step, each shaped like the batch. Unused ones are None."""

    old_logprobs: Tensor
    engine_logprobs: Tensor
    advantages: Tensor
    old_values: Tensor | None
    returns: Tensor | None
    reference_logprobs: Tensor | None

    def of(self, part: MicroBatch) -> "Targets":
        old_logprobs, engine_logprobs, advantages, *optional = self
        rest = (None if target is None else part.gather(target) for target in optional)
        return Targets(part.gather(old_logprobs), part.gather(engine_logprobs), part.gather(advantages), *rest)


class PPOTrainer:
    """Trains in this process, on a GPU if it sees one. `RayTrainer` runs it in an actor."""

    def __init__(self, spec: TrainerSpec) -> None:
        transformers.logging.disable_progress_bar()
        self.spec = spec
        on_gpu = torch.cuda.is_available() and spec.gpus != 0
        self._device = torch.device("cuda" if on_gpu else "cpu")
        dtype = spec.dtype if spec.dtype != "auto" else "bfloat16" if on_gpu else "float32"
        self.policy = Policy(read_model(spec.model), getattr(torch, dtype)).to(self._device)
        self.policy.require_own_logprobs()
        self._reference = copy.deepcopy(self.policy).requires_grad_(False) if spec.kl_coef or spec.track_kl else None
        self._tokenizer = load_tokenizer(spec.model)
        self._optimizer = torch.optim.AdamW(
            [
                {"params": self.policy.model.parameters(), "lr": spec.learning_rate},
                {"params": self.policy.value_head.parameters(), "lr": spec.value_learning_rate},
            ],
            weight_decay=spec.weight_decay,
            fused=True,
        )
        self._random = random.Random(spec.seed)

    def step(self, batch: Batch) -> StepResult:
        require(bool((batch.temperatures > 0).all()), "greedy samples cannot be trained on: raise the temperature")
        spec = self.spec
        count = min(spec.minibatches, len(batch))
        minibatches = []
        for _ in range(spec.epochs):
            order = self._random.sample(range(len(batch)), len(batch))
            minibatches += [self._split(batch, order[start::count]) for start in range(count)]

        # The step's first pass sees the old weights anyway, so its result also serves as their evaluation.
        first = minibatches[0][0]
        others = self._split(batch, sorted(set(range(len(batch))) - set(first.rows)))
        reference = self._evaluate(self._reference, batch, [first, *others])[0] if self._reference else None
        old = self._evaluate(self.policy, batch, others)
        first_outputs = first.run(self.policy)
        first.scatter(first_outputs.detach(), old)
        targets = self._targets(batch, old[0], old[1], reference)

        totals: dict[str, float] = defaultdict(float)
        for index, minibatch in enumerate(minibatches):
            for name, value in self._update(minibatch, targets, None if index else first_outputs).items():
                totals[name] += value / len(minibatches)
        if batch.teacher_logprobs is not None:
            totals["teacher_kl"] = float((targets.old_logprobs - batch.teacher_logprobs)[batch.loss_mask].mean())
        return StepResult(targets.old_logprobs, dict(totals))

    @torch.no_grad()
    def logprobs(self, token_ids: Sequence[int], temperature: float = 1.0) -> list[float]:
        ids = torch.tensor([list(token_ids)], device=self._device)
        mask = torch.arange(len(token_ids), device=self._device)[None] > 0
        logprobs, _ = self.policy(ids, mask, torch.tensor([float(temperature)], device=self._device))
        return list(logprobs.tolist())

    def save_weights(self, folder: Path) -> None:
        self.policy.model.save_pretrained(folder)
        self._tokenizer.save_pretrained(folder)
        value_head = Path(folder, VALUE_HEAD_FILE)
        value_head.parent.mkdir(exist_ok=True)
        save_file(self.policy.value_head.state_dict(), value_head)

    def load_weights(self, folder: Path) -> None:
        self.policy.model.load_state_dict(read_model(folder).state_dict())
        if (value_head := Path(folder, VALUE_HEAD_FILE)).exists():
            self.policy.value_head.load_state_dict(load_file(value_head))

    def save_checkpoint(self, folder: Path) -> None:
        self.save_weights(folder)
        Path(folder, OPTIMIZER_FILE).parent.mkdir()
        save_optimizer(self._optimizer, self.policy, Path(folder, OPTIMIZER_FILE))
        # A step draws nothing else: dropout is off.
        Path(folder, RANDOM_FILE).write_text(json.dumps(self._random.getstate()))

    def load_checkpoint(self, folder: Path) -> None:
        for name in (VALUE_HEAD_FILE, OPTIMIZER_FILE, RANDOM_FILE):
            require(Path(folder, name).is_file(), f"the checkpoint {folder} lacks {name}: restore it")
        self.load_weights(folder)
        load_optimizer(self._optimizer, self.policy, Path(folder, OPTIMIZER_FILE))
        version, state, gauss = json.loads(Path(folder, RANDOM_FILE).read_text())
        self._random.setstate((version, tuple(state), gauss))

    def _split(self, batch: Batch, rows: Sequence[int]) -> list[MicroBatch]:
        parts = split_by_tokens(batch, rows, self.spec.micro_batch_tokens)
        return [MicroBatch(part, batch.select(part), self._device) for part in parts]

    @torch.no_grad()
    def _evaluate(self, policy: Policy, batch: Batch, parts: Sequence[MicroBatch]) -> Tensor:
        """The logprobs and the values of `parts`, each shaped like the batch."""
        outputs = torch.zeros(2, *batch.token_ids.shape)
        for part in parts:
            part.scatter(part.run(policy), outputs)
        return outputs

    def _targets(self, batch: Batch, logprobs: Tensor, values: Tensor, reference: Tensor | None) -> Targets:
        spec, mask = self.spec, batch.loss_mask
        if spec.algorithm == "grpo":
            advantages = grpo(batch.rewards, batch.group_index, batch.episode_index)[:, None] * mask
            targets = Targets(logprobs, batch.logprobs, advantages, None, None, reference)
        else:
            advantages, returns = gae(
                batch.rewards_to_go, values, mask, spec.gamma, spec.gae_lambda, batch.turn_rewards
            )
            targets = Targets(logprobs, batch.logprobs, whiten(advantages, mask), values, returns, reference)
        if batch.teacher_logprobs is None:
            return targets
        return targets._replace(advantages=targets.advantages + spec.teacher_coef * (batch.teacher_logprobs - logprobs))

    def _update(self, minibatch: Sequence[MicroBatch], targets: Targets, outputs: Tensor | None) -> dict[str, float]:
        """One optimizer step on the mean loss of the minibatch's tokens, however they are split up.

        `outputs` are those of its first part, if that has been run already.
        """
        tokens = sum(part.sampled_tokens for part in minibatch)
        means: dict[str, float] = defaultdict(float)
        try:
            for part in minibatch:
                if outputs is None or part is not minibatch[0]:
                    outputs = part.run(self.policy)
                terms = self._loss_terms(outputs[0], outputs[1], targets.of(part))
                (terms["loss"].sum() / tokens).backward()
                for name, term in terms.items():
                    means[name] += float(term.detach().sum()) / tokens
            norm = torch.nn.utils.clip_grad_norm_(self.policy.parameters(), self.spec.max_grad_norm)
            if not norm.isfinite():
                raise RolloutError("the gradients are not finite: lower the learning rate, or rescale the rewards")
            self._optimizer.step()
        finally:
            self._optimizer.zero_grad()
        return {**means, "grad_norm": float(norm)}

    def _loss_terms(self, logprobs: Tensor, values: Tensor, targets: Targets) -> dict[str, Tensor]:
        spec = self.spec
        # The clip stays around the trainer's own old policy, however old the samples are.
        weights = importance_weights(
            targets.old_logprobs, targets.engine_logprobs, spec.correction, spec.correction_limit
        )
        loss = weights * clipped_policy_loss(logprobs, targets.old_logprobs, targets.advantages, spec.clip)
        terms = {
            "policy_loss": loss,
            "clip_fraction": (logprobs - targets.old_logprobs).expm1().abs() > spec.clip,
            "importance_weight": weights,
            "entropy": -targets.old_logprobs,
        }
        if targets.old_values is not None and targets.returns is not None:
            terms["value_loss"] = clipped_value_loss(values, targets.old_values, targets.returns, spec.value_clip)
            loss = loss + spec.value_coef * terms["value_loss"]
        if targets.reference_logprobs is not None:
            terms["kl"] = kl_estimate(logprobs, targets.reference_logprobs)
            # Of the policy that sampled, and without the heavy tail of the estimate above.
            terms["sampled_kl"] = targets.old_logprobs - targets.reference_logprobs
            if spec.kl_coef:
                loss = loss + spec.kl_coef * terms["kl"]
        return {"loss": loss, **terms}
