"""How far finished runs have moved from their starting model: `python -m benchmarks.final_kl RUN...`.

A step's `sampled_kl` looks only at the sampled tokens, and is too noisy to compare runs by. This sums over the whole
vocabulary, at each position that the last evaluation sampled.
"""

import sys
import tomllib
from pathlib import Path

import numpy as np
import pandas

from engine_launcher.conformance.models import Reference


def final_kl(run: Path) -> np.ndarray:
    """Each episode's mean KL per token."""
    start = Reference(tomllib.loads((run / "config.toml").read_text())["model"])
    end = Reference(max((run / "checkpoints").glob("step-*")))
    divergences = []
    for row in pandas.read_parquet(max((run / "trajectories").glob("*-eval.parquet"))).itertuples():
        trained, starting = (model.distributions(row.token_ids[:-1])[row.loss_mask[1:] == 1] for model in (end, start))
        divergences.append(float((trained.exp() * (trained - starting)).sum(1).mean()))
    return np.array(divergences)


if __name__ == "__main__":
    for folder in sys.argv[1:]:
        kl = final_kl(Path(folder))
        print(f"{folder}: {kl.mean():.3f} per token, with a standard error of {kl.std(ddof=1) / len(kl) ** 0.5:.3f}")
