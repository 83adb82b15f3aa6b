"""How far the engines' logprobs are from the trainer's."""

import numpy as np
from torch import Tensor

from rollout.errors import require
from trainer_bridge.batch import Batch

RATIO_BAND = 0.1


def logprob_gap(batch: Batch, trainer_logprobs: Tensor, version: int) -> dict[str, float | None]:
    """On tokens sampled from `version`, the trainer's own. Sizes, not signs: signed errors would cancel."""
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
