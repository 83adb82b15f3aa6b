"""What to train, and how."""

import msgspec

from rollout.errors import require, suggest

ALGORITHMS = ("ppo", "grpo")
CORRECTIONS = ("truncate", "mask", "none")
DTYPES = ("auto", "float32", "bfloat16")


class TrainerSpec(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Settings of the built-in trainer.

    Attributes:
        model: A Hugging Face folder or hub name.
        algorithm: "ppo" takes advantages from GAE and a value head, "grpo" from each group's rewards.
        epochs: Passes over each step's batch.
        minibatches: Optimizer steps in each pass.
        micro_batch_tokens: Positions in one forward pass, padding included. It sets memory, not the result.
        correction: How tokens are weighted for having come from older weights, or from an engine that rounds
            otherwise: "truncate" or "mask" their importance weights at `correction_limit`, or "none".
        kl_coef: The weight of the KL penalty against the starting model, which is kept only if it is above 0.
        track_kl: Keeps the starting model even so, to report the KL.
        teacher_coef: The weight of a teacher's logprob minus the policy's in each token's advantage.
        dtype: The precision of computation; "auto" is bfloat16 on a GPU. Weights stay float32.
        gpus: What the trainer's actor reserves: up to one GPU. By default one, if the node has any.
        cpus: What the trainer's actor reserves.
        threads: Compute threads of the trainer's actor. By default, all cores.
    """

    model: str
    algorithm: str = "ppo"
    learning_rate: float = 1e-6
    value_learning_rate: float = 1e-4
    weight_decay: float = 0.0
    max_grad_norm: float = 1.0
    epochs: int = 1
    minibatches: int = 1
    micro_batch_tokens: int = 4096
    clip: float = 0.2
    value_clip: float = 0.2
    value_coef: float = 0.5
    gamma: float = 1.0
    gae_lambda: float = 0.95
    correction: str = "truncate"
    correction_limit: float = 2.0
    kl_coef: float = 0.0
    track_kl: bool = False
    teacher_coef: float = 1.0
    dtype: str = "auto"
    seed: int = 0
    gpus: float | None = None
    cpus: float = 0.5
    threads: int | None = None

    def __post_init__(self) -> None:
        for name, valid in (("algorithm", ALGORITHMS), ("correction", CORRECTIONS), ("dtype", DTYPES)):
            value = getattr(self, name)
            require(value in valid, f"unknown {name} {value!r}. {suggest(value, valid)}")
        for name in (
            "max_grad_norm",
            "epochs",
            "minibatches",
            "micro_batch_tokens",
            "clip",
            "value_clip",
            "cpus",
        ):
            require(getattr(self, name) > 0, f"{name} must be above 0, not {getattr(self, name)}")
        for name in ("learning_rate", "value_learning_rate", "weight_decay", "value_coef", "kl_coef", "teacher_coef"):
            require(getattr(self, name) >= 0, f"{name} must be 0 or more, not {getattr(self, name)}")
        for name in ("gamma", "gae_lambda", "gpus"):
            value = getattr(self, name)
            require(value is None or 0 <= value <= 1, f"{name} must be from 0 to 1, not {value}")
        require(self.correction_limit > 1, f"correction_limit must be above 1, not {self.correction_limit}")
        require(self.threads is None or self.threads > 0, f"threads must be above 0, not {self.threads}")
