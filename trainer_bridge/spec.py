"""`TrainerSpec`: the settings of the built-in trainer."""

from typing import Literal

import msgspec

from rollout.errors import require, require_finite, suggest

WeightTransportName = Literal["auto", "memory", "broadcast", "files"]
CHOICES = {
    "algorithm": ("ppo", "grpo", "grpo_unnormalized", "rloo"),
    "average": ("token", "sequence"),
    "correction": ("truncate", "mask", "none"),
    "decay": ("none", "linear", "cosine"),
    "dtype": ("auto", "float32", "bfloat16", "float16"),
}
POSITIVE = (
    *("max_grad_norm", "epochs", "minibatches", "micro_batch_tokens", "clip", "clip_high", "value_clip"),
    *("lora_rank", "lora_alpha", "workers", "cpus", "threads"),
)
NOT_NEGATIVE = (
    *("learning_rate", "value_learning_rate", "warmup_steps", "weight_decay"),
    *("value_coef", "kl_coef", "teacher_coef"),
)
SHARES = ("gamma", "gae_lambda", "decay_to", "gpus")
# Infinity switches these off.
BOUNDS = ("max_grad_norm", "clip", "clip_high", "value_clip", "correction_limit")


class TrainerSpec(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Settings of the built-in trainer.

    Attributes:
        model: A Hugging Face folder or hub name.
        algorithm: "ppo" takes advantages from GAE and a value head, and the others from each group's rewards:
            "grpo" standardises them, "grpo_unnormalized" subtracts their mean, and "rloo" the others' mean.
        learning_rate: AdamW's learning rate for the model.
        value_learning_rate: AdamW's learning rate for the value head.
        warmup_steps: Training steps over which the learning rates rise to their full size.
        decay: The learning rates' schedule after the warmup: "none", "linear" or "cosine".
        decay_steps: The training step after which the decay ends. In a config, `steps` by default.
        decay_to: The fraction of the learning rates that is left after the decay.
        weight_decay: AdamW's weight decay.
        max_grad_norm: Larger gradients are scaled down to this.
        epochs: Passes over each step's batch.
        minibatches: Optimizer steps in each epoch.
        micro_batch_tokens: Positions in one microbatch, padding included. It sets memory, not the result.
        packing: Packs a microbatch's rows into one sequence, without padding, where the model allows it.
        share_prefixes: Computes a prefix once for the packed rows that start with it.
        gradient_checkpointing: Saves memory by computing each layer again in the backward pass.
        clip: How far the policy ratio may fall below 1, and without `clip_high` how far it may rise.
        clip_high: How far the policy ratio may rise above 1.
        average: "token" weighs every token the same, and "sequence" every episode.
        value_clip: How far a value may move in one step before its loss is clipped.
        value_coef: The weight of the value loss.
        gamma: GAE's discount for each sampled token.
        gae_lambda: GAE's trade-off between bias and variance.
        correction: The off-policy correction for tokens from older weights, or from an engine that rounds
            differently: "truncate" or "mask" their importance weights at `correction_limit`, or "none".
        correction_limit: The largest importance weight.
        kl_coef: The weight of the KL penalty against the reference (starting) model, kept only if this is above 0.
        track_kl: Keeps the reference model even without a KL penalty, to report the KL.
        teacher_coef: The weight of a teacher's logprob minus the policy's in each token's advantage.
        lora_rank: Trains a LoRA adapter of this rank, and leaves the model's own weights alone.
        lora_alpha: By default, twice the rank.
        lora_targets: Names of the layers to adapt. By default, all linear ones but the output head.
        dtype: The precision of computation: "float32", "bfloat16", or "float16" with loss scaling. "auto" is
            bfloat16 on a GPU. Weights stay float32.
        workers: Actors that the model is sharded over.
        gpus: What each worker reserves: up to one GPU. By default one, if the node has any.
        cpus: What each worker reserves.
        threads: Compute threads of each worker. By default the workers divide the cores.
        offload: Keeps all but the weights off the GPU between steps.
        trust_remote_code: Runs the Python code that comes with the model, for models that need it.
    """

    model: str
    algorithm: str = "ppo"
    learning_rate: float = 1e-6
    value_learning_rate: float = 1e-4
    warmup_steps: int = 0
    decay: str = "none"
    decay_steps: int | None = None
    decay_to: float = 0.0
    weight_decay: float = 0.0
    max_grad_norm: float = 1.0
    epochs: int = 1
    minibatches: int = 1
    micro_batch_tokens: int = 4096
    packing: bool = True
    share_prefixes: bool = True
    gradient_checkpointing: bool = False
    clip: float = 0.2
    clip_high: float | None = None
    average: str = "token"
    value_clip: float = 0.2
    value_coef: float = 0.5
    gamma: float = 1.0
    gae_lambda: float = 0.95
    correction: str = "truncate"
    correction_limit: float = 2.0
    kl_coef: float = 0.0
    track_kl: bool = False
    teacher_coef: float = 1.0
    lora_rank: int | None = None
    lora_alpha: int | None = None
    lora_targets: tuple[str, ...] = ()
    dtype: str = "auto"
    seed: int = 0
    workers: int = 1
    gpus: float | None = None
    cpus: float = 0.5
    threads: int | None = None
    offload: bool = False
    trust_remote_code: bool = False

    def __post_init__(self) -> None:
        values = msgspec.structs.asdict(self)
        require_finite(values, BOUNDS)
        for name, valid in CHOICES.items():
            require(values[name] in valid, f"unknown {name} {values[name]!r}. {suggest(values[name], valid)}")
        for name in POSITIVE:
            require(values[name] is None or values[name] > 0, f"{name} must be above 0, not {values[name]}")
        for name in NOT_NEGATIVE:
            require(values[name] >= 0, f"{name} must be 0 or more, not {values[name]}")
        for name in SHARES:
            require(values[name] is None or 0 <= values[name] <= 1, f"{name} must be from 0 to 1, not {values[name]}")
        require(self.correction_limit > 1, f"correction_limit must be above 1, not {self.correction_limit}")
        require(
            self.decay == "none" or (self.decay_steps or 0) > self.warmup_steps,
            f"a decay needs decay_steps, above the {self.warmup_steps} warmup_steps",
        )
        require(not isinstance(self.lora_targets, str), "lora_targets is a list of names")
        require(self.lora_rank or not (self.lora_alpha or self.lora_targets), "set lora_rank to train an adapter")
        require(self.workers == 1 or self.gpus in (None, 0, 1), "several workers need a whole GPU each: unset gpus")
