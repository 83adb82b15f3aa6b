"""Metrics of the mismatch between the engines' logprobs and the trainer's, from rounding and from staleness."""

import numpy as np
from torch import Tensor

from rollout.errors import require
from trainer_bridge.batch import Batch

RATIO_BAND = 0.1
RATIO_QUANTILES = {"min": 0, "p01": 0.01, "p99": 0.99, "max": 1}


def logprob_gap(batch: Batch, trainer_logprobs: Tensor, version: int) -> dict[str, float | None]:
    """Metrics of the logprob gap on tokens sampled from `version`, the trainer's current one.

    They use absolute differences, since signed errors would cancel.
    """
    require(
        trainer_logprobs.shape == batch.logprobs.shape,
        f"StepResult.logprobs has shape {tuple(trainer_logprobs.shape)}: "
        f"it must be unshifted, with the batch's shape {tuple(batch.logprobs.shape)}",
    )
    log_ratio = (trainer_logprobs.detach().cpu().float() - batch.logprobs)[batch.versions == version].numpy()
    if not len(log_ratio):
        return {"logprob_gap": None}
    gap = np.abs(log_ratio)
    return {
        "logprob_gap": float(gap.mean()),
        "logprob_gap_p99": float(np.quantile(gap, 0.99)),
        "logprob_gap_max": float(gap.max()),
        "ratio_out_of_band": float((np.abs(np.expm1(log_ratio)) > RATIO_BAND).mean()),
    }


def staleness(batch: Batch, trainer_logprobs: Tensor, version: int) -> dict[str, float]:
    """Metrics over all sampled tokens: their age in versions, and the trainer's probability over the engine's."""
    ages = (version - batch.versions[batch.loss_mask]).numpy()
    log_ratio = (trainer_logprobs.detach().cpu().float() - batch.logprobs)[batch.loss_mask].numpy()
    quantiles = np.exp(np.quantile(log_ratio, list(RATIO_QUANTILES.values())).astype(np.float64))
    return {
        "staleness": float(ages.mean()),
        "staleness_max": int(ages.max()),
        **{f"ratio_{name}": float(value) for name, value in zip(RATIO_QUANTILES, quantiles, strict=True)},
    }
