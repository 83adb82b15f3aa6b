"""The built-in trainer, with one code path for every algorithm and any number of workers."""

import json
import random
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path

import numpy as np
import torch
import transformers
from safetensors.torch import save_file
from torch import Tensor

from rollout.errors import require
from rollout.model import load_tokenizer, read_model_config
from rollout.sampling import derive_seed
from rollout.transformers_models import remove_towers
from trainer_bridge.algorithms.balance import balance_for
from trainer_bridge.algorithms.objective import Advantage, Objective, PolicyLoss, Targets
from trainer_bridge.batch import Batch, Ragged
from trainer_bridge.ppo.export import Exporter
from trainer_bridge.ppo.lora import Adapter
from trainer_bridge.ppo.micro_batches import MicroBatch, Minibatch
from trainer_bridge.ppo.optimizer import Optimizer
from trainer_bridge.ppo.policy import Policy, PolicyOutput, Sample, read_model
from trainer_bridge.ppo.policy_files import VALUE_HEAD_FILE, PolicyFiles
from trainer_bridge.ppo.worker_group import WorkerGroup
from trainer_bridge.spec import TrainerSpec
from trainer_bridge.trainer import StepResult, ragged_result

OPTIMIZER_FILE = "trainer/optimizer.safetensors"
STATE_FILE = "trainer/state.json"


class PPOTrainer:
    """Trains in this process, on a GPU if it sees one. `RayTrainer` runs it in one actor or several.

    `advantage(batch)` replaces the spec's `algorithm`, and `policy_loss(tokens)` the clipped loss.
    """

    def __init__(
        self, spec: TrainerSpec, *, advantage: Advantage | None = None, policy_loss: PolicyLoss | None = None
    ) -> None:
        transformers.logging.disable_progress_bar()
        self.spec = spec
        self.fixed_settings = {"advantage": advantage, "policy_loss": policy_loss}
        require(
            spec.lora_rank or not read_model_config(spec.model).get("quantization_config"),
            f"{spec.model} is quantized, so trained weights would not fit the engines that started on it: "
            "start from a copy in bfloat16",
        )
        on_gpu = torch.cuda.is_available() and spec.gpus != 0
        self._worker_group = WorkerGroup(spec.workers, torch.device("cuda" if on_gpu else "cpu"))
        dtype = getattr(torch, spec.dtype if spec.dtype != "auto" else "bfloat16" if on_gpu else "float32")
        self._idle_device = torch.device("cpu") if spec.offload else self._worker_group.device
        self._tracks_kl = bool(spec.kl_coef or spec.track_kl)
        self._reference = None
        # First, and offloaded at once: beside engines that are awake, there is room for only one model.
        if self._tracks_kl and not spec.lora_rank:
            remove_towers(model := read_model(spec.model, spec.trust_remote_code))
            self._reference = Policy(model, dtype, spec.packing, spec.share_prefixes)
            self._worker_group.place(self._reference.requires_grad_(False), self._reference.layers, dtype)
            if spec.offload:
                self._reference.to(self._idle_device)
        towers = remove_towers(model := read_model(spec.model, spec.trust_remote_code))
        self.policy = Policy(model, dtype, spec.packing, spec.share_prefixes, balance_for(model.config))
        self._adapter = Adapter(model, spec) if spec.lora_rank else None
        writer = self._adapter or Exporter(spec.model, model, towers)
        if spec.gradient_checkpointing:
            self.policy.checkpoint_layers()
        self._worker_group.place(self.policy, self.policy.layers, dtype)
        self._objective = Objective(spec, advantage, policy_loss)
        self._optimizer = Optimizer(self.policy, spec, self._worker_group)
        tokenizer = load_tokenizer(spec.model, spec.trust_remote_code)
        self._files = PolicyFiles(self.policy, writer, tokenizer, self._worker_group, spec.trust_remote_code)
        self._steps = 0
        self._offload()

    def step(self, batch: Batch) -> StepResult:
        require(bool((batch.temperatures > 0).all()), "greedy samples cannot be trained on: raise the temperature")
        rows = Ragged(batch.to("cpu"))
        self.policy.check_length(max(map(len, rows.masks)))
        first, *later = (self._minibatch(rows, members) for members in self._draw_minibatches(rows.batch))
        others = self._minibatch(rows, sorted(set(range(len(batch))) - set(first.members))).micro_batches
        with self._loaded():
            reference = self._reference_logprobs(rows, [*first.micro_batches, *others]) if self._tracks_kl else None
            choices = self._expert_choices(first)
            # The first minibatch sees the old weights anyway, so its forward passes also give its old logprobs.
            if self._objective.needs_values:
                # But GAE needs every value before the first gradient, and only one microbatch's graph is kept.
                old = [rows.zeros(), rows.zeros()]
                self._evaluate(self.policy, [*first.micro_batches[1:], *others], old)
                first.micro_batches[0].scatter(first_outputs := first.micro_batches[0].run(self.policy), old)
                for flat in old:
                    self._worker_group.all_reduce(flat)
                targets = self._objective.targets(rows, old, reference)
                results = [self._update(first, targets, choices, first_outputs=first_outputs)]
            else:
                old = [rows.zeros()]
                self._evaluate(self.policy, others, old)
                targets = self._objective.targets(rows, old, reference)
                results = [self._update(first, targets, choices, record_in=old)]
                self._worker_group.all_reduce(old[0])
            results += [self._update(minibatch, targets, self._expert_choices(minibatch)) for minibatch in later]
        self._steps += 1
        metrics = {name: float(np.mean([result[name] for result in results])) for name in results[0]}
        return ragged_result(rows, old[0], metrics)

    @torch.no_grad()
    def logprobs(self, token_ids: Sequence[int], temperature: float = 1.0) -> list[float]:
        sample = Sample.all_sampled(np.array(token_ids, np.int64), temperature)
        return list(self.policy({0: sample}).per_token[0].tolist())

    def save_weights(self, folder: Path) -> None:
        self._files.save(Path(folder))
        self._offload()

    def load_weights(self, folder: Path) -> None:
        self._files.load(Path(folder))
        self._offload()

    def save_checkpoint(self, folder: Path) -> None:
        # The optimizer's gathering comes first: a worker that fails to write must not be waited for.
        state = self._optimizer.gather_state()
        self.save_weights(folder)
        if state is not None:
            Path(folder, OPTIMIZER_FILE).parent.mkdir()
            save_file(state, Path(folder, OPTIMIZER_FILE))
            Path(folder, STATE_FILE).write_text(json.dumps({"steps": self._steps}))

    def load_checkpoint(self, folder: Path) -> None:
        for name in (VALUE_HEAD_FILE, OPTIMIZER_FILE, STATE_FILE):
            require(Path(folder, name).is_file(), f"the checkpoint {folder} lacks {name}: restore it")
        self._files.load(Path(folder))
        self._optimizer.load_state(Path(folder, OPTIMIZER_FILE), self._idle_device)
        self._offload()
        self._steps = json.loads(Path(folder, STATE_FILE).read_text())["steps"]

    def _draw_minibatches(self, batch: Batch) -> Iterator[list[int]]:
        """Yields the rows of each minibatch of each epoch.

        An episode's rows stay together, and so do a group's episodes where they can, for their shared prompt.
        """
        groups: dict[int, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
        for row, (group, episode) in enumerate(torch.stack([batch.group_index, batch.episode_index], 1).tolist()):
            groups[group][episode].append(row)
        generator = random.Random(derive_seed(self.spec.seed, "minibatches", self._steps))
        for _ in range(self.spec.epochs):
            shuffled = generator.sample(list(groups.values()), len(groups))
            episodes = [rows for group in shuffled for rows in group.values()]
            for chunk in np.array_split(np.arange(len(episodes)), min(self.spec.minibatches, len(episodes))):
                yield [row for episode in chunk for row in episodes[episode]]

    def _minibatch(self, rows: Ragged, members: list[int]) -> Minibatch:
        return Minibatch(rows, members, self.spec, self._worker_group, self.policy.packs)

    @torch.no_grad()
    def _evaluate(self, policy: Policy, micro_batches: Sequence[MicroBatch], outputs: Sequence[Tensor]) -> None:
        """Fills in the logprobs of this worker's `micro_batches`, and their values if there are two `outputs`."""
        for micro_batch in micro_batches:
            micro_batch.scatter(micro_batch.run(policy), outputs)

    def _reference_logprobs(self, rows: Ragged, micro_batches: Sequence[MicroBatch]) -> Tensor:
        logprobs = rows.zeros()
        with self._adapter.disabled() if self._adapter else nullcontext():
            self._evaluate(self._reference or self.policy, micro_batches, [logprobs])
        self._worker_group.all_reduce(logprobs)
        return logprobs

    @torch.no_grad()
    def _expert_choices(self, minibatch: Minibatch) -> Tensor | None:
        """How often the whole minibatch chooses each expert, if there is a balance loss.

        It takes a pass of its own. Each microbatch's own choices would make the loss depend on how rows are split.
        """
        if not self.policy.balance:
            return None
        routings = (micro_batch.run(self.policy).routing for micro_batch in minibatch.micro_batches)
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
                outputs = micro_batch.run(self.policy) if index or first_outputs is None else first_outputs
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
                if (balance := self.policy.balance) and outputs.routing and expert_choices is not None:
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
            self.policy.zero_grad()

    @contextmanager
    def _loaded(self) -> Iterator[None]:
        if self.spec.offload:
            self._move_idle_state(self._worker_group.device)
        try:
            yield
        finally:
            self._offload()

    def _offload(self) -> None:
        """Moves the optimizer state and the reference model off the GPU, if the spec asks for that.

        The weights stay: updates are checked against them while the engines are awake.
        """
        if self.spec.offload:
            self._move_idle_state(self._idle_device)
            torch.cuda.empty_cache()

    def _move_idle_state(self, device: torch.device) -> None:
        self._optimizer.move_to(device)
        if self._reference:
            self._reference.to(device)
