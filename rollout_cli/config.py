"""The training config: its keys, and the specs that it stands for."""

from typing import Literal

import msgspec

from engine_launcher import EngineSpec
from rollout import Limits, Sampling
from rollout.episodes import EPISODE_TIMEOUT
from rollout.errors import require
from rollout_cli.inputs import Play
from trainer_bridge import Schedule, TrainerSpec


class Section(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    pass


class TasksSection(Section, frozen=True, kw_only=True):
    train: str
    eval: str | None = None
    held_out: int = 0
    prompt_field: str | None = None
    system: str | None = None

    def __post_init__(self) -> None:
        require(self.held_out >= 0, f"held_out must be 0 or more, not {self.held_out}")
        require(not (self.eval and self.held_out), "set eval or held_out, not both")


class StreamSection(Section, frozen=True):
    group_size: int = 8
    groups_per_step: int = 32
    max_staleness: int = 0
    drop_equal_rewards: bool = False
    max_refills: int | None = None
    episode_timeout: float = EPISODE_TIMEOUT


class ClientSection(Section, frozen=True):
    chat_template: str | None = None
    agent_host: str = "127.0.0.1"
    encoding: Literal["packed", "pairs"] = "packed"
    text: Literal["engine", "local"] = "engine"
    flush_tokens: int = 512
    split_requests: bool = False
    keep_prefix_cache: bool = False
    send_seeds: bool = True
    limits: Limits = Limits()

    def __post_init__(self) -> None:
        require(self.flush_tokens >= 1, f"flush_tokens must be at least 1, not {self.flush_tokens}")


class TeacherSection(Section, frozen=True):
    url: str | None = None
    model: str | None = None


class Config(Section, frozen=True, kw_only=True):
    model: str
    reward: str | None = None
    reward_timeout: float | None = None
    agent: str | None = None
    advantage: str | None = None
    policy_loss: str | None = None
    steps: int
    take_turns: bool = False
    seed: int = 0
    eval_every: int = 10
    eval_samples: int = 1
    checkpoint_every: int = 50
    keep_checkpoints: int = 1
    max_failed_share: float = 0.5
    probe_tolerance: float | None = None
    tasks: TasksSection
    sampling: Sampling = Sampling()
    stream: StreamSection = StreamSection()
    client: ClientSection = ClientSection()
    teacher: TeacherSection = TeacherSection()
    engine: EngineSpec
    trainer: TrainerSpec

    def __post_init__(self) -> None:
        self.schedule()
        require(self.reward or self.agent or self.teacher.url, "the key 'reward' is missing: set it, or 'agent'")
        require(self.teacher.url or not self.teacher.model, "teacher.url is missing: start one with rollout serve")
        require(self.sampling.temperature > 0, "sampling.temperature must be above 0 for training")
        require(
            self.trainer.algorithm == "ppo" or self.advantage or self.stream.group_size > 1,
            f"{self.trainer.algorithm} compares the samples of a group: set stream.group_size to 2 or more",
        )

    def play(self) -> Play:
        return Play(self.agent, self.reward, self.reward_timeout, self.tasks.prompt_field, self.tasks.system)

    def schedule(self) -> Schedule:
        return Schedule(
            steps=self.steps,
            take_turns=self.take_turns,
            eval_every=self.eval_every,
            eval_samples=self.eval_samples,
            checkpoint_every=self.checkpoint_every,
            keep_checkpoints=self.keep_checkpoints,
            max_failed_share=self.max_failed_share,
            probe_tolerance=self.probe_tolerance,
            seed=self.seed,
            **msgspec.structs.asdict(self.stream),
        )
