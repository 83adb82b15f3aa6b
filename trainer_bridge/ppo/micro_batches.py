"""Splits a minibatch into the microbatches that one worker runs."""

import numpy as np
import torch
from torch import Tensor

from trainer_bridge.algorithms.balance import Routing
from trainer_bridge.batch import Batch
from trainer_bridge.ppo.packing import in_rounds, positions_spent, split_packed, split_padded
from trainer_bridge.ppo.policy import Policy, PolicyOutput, Sample
from trainer_bridge.ppo.worker_group import WorkerGroup
from trainer_bridge.spec import TrainerSpec

# Every worker takes part in every round, because the others need its shard of the weights.
IDLE = {0: Sample(np.zeros(2, np.int64), np.zeros(2, np.bool_), 1.0)}


class MicroBatch:
    """The rows of one forward pass. Its results are flat: one entry for each sampled token, in row order."""

    def __init__(self, batch: Batch, samples: dict[int, Sample], device: torch.device) -> None:
        self._samples = samples or IDLE
        self._device = device
        rows = torch.tensor(list(samples), dtype=torch.int64)
        index, self._positions = batch.loss_mask[rows].nonzero(as_tuple=True)
        # Each token's row in the batch.
        self.rows = rows[index]

    def run(self, policy: Policy) -> PolicyOutput:
        output: PolicyOutput = policy(self._samples)
        if output.routing and self._samples is IDLE:
            # An idle worker's tokens are no part of the batch.
            return output._replace(routing=Routing(*(0 * sums for sums in output.routing)))
        return output

    def gather(self, per_token: Tensor) -> Tensor:
        return per_token[self.rows, self._positions].to(self._device)

    def scatter(self, output: PolicyOutput, per_token: Tensor) -> None:
        per_token[..., self.rows, self._positions] = output.per_token.detach().cpu()


class Minibatch:
    """The rows of one optimizer step. `micro_batches` are this worker's, and the rest is the same on every worker."""

    def __init__(
        self, batch: Batch, rows: list[int], spec: TrainerSpec, worker_group: WorkerGroup, packs: bool
    ) -> None:
        self.rows = rows
        samples = {row: _sample(batch, row) for row in rows}
        inputs = {row: sample.token_ids[:-1] for row, sample in samples.items()}
        if packs and rows:
            plans = split_packed(inputs, spec.micro_batch_tokens, worker_group.size, spec.share_prefixes)
        else:
            plans = split_padded(inputs, spec.micro_batch_tokens, worker_group.size)
        rounds = in_rounds(plans, worker_group.size)
        self.micro_batches = [
            MicroBatch(batch, {row: samples[row] for row in in_round[worker_group.rank].rows}, worker_group.device)
            for in_round in rounds
        ]
        self._tokens = sum(map(len, inputs.values()))
        self._needed = sum(plan.size for plan in plans) if packs else self._tokens
        self._spent = positions_spent(plans, worker_group.size)

    def metrics(self) -> dict[str, float]:
        return {
            "positions_wasted": 1 - self._needed / self._spent,
            "positions_shared": 1 - self._needed / self._tokens,
        }


def _sample(batch: Batch, row: int) -> Sample:
    length = int(batch.attention_mask[row].sum())
    token_ids, mask = batch.token_ids[row, :length].numpy(), batch.loss_mask[row, :length].numpy()
    return Sample(token_ids, mask, float(batch.temperatures[row]))
