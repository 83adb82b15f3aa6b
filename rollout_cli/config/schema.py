"""The training config: its keys, and the specs that it stands for."""

from typing import Annotated, Literal

import msgspec

from engine_launcher import EngineSpec
from rollout import Limits, Sampling
from rollout.errors import require
from rollout_cli.inputs import AgentConfig
from rollout_cli.task_reader import TaskReader
from trainer_bridge import Schedule, TrainerSpec

Source = str | list[str]


class Section(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    pass


class TasksSection(Section, frozen=True, kw_only=True):
    """Where tasks come from, and what their prompts are.

    Attributes:
        train: Required. A task file, a folder or pattern of them, a dataset as hf:NAME, or a list of those.
        eval: Held-out tasks, in the same forms.
        held_out: In place of `eval`, how many training tasks to set aside. They are the same for every seed.
        prompt_field: The field with the prompt. By default prompt, messages, question or problem.
        template: Makes each prompt from its task's fields, like "{context} {question}".
        system: A system message for prompts that have none.
        max_prompt_tokens: The longest prompt. By default, one token less than the engines' context.
        overlong: "refuse" stops at a longer prompt, and "skip" leaves its task out. Both name its row.
    """

    train: Source
    eval: Source | None = None
    held_out: int = 0
    prompt_field: str | None = None
    template: str | None = None
    system: str | None = None
    max_prompt_tokens: Annotated[int, msgspec.Meta(ge=1)] | None = None
    overlong: Literal["refuse", "skip"] = "refuse"

    def __post_init__(self) -> None:
        require(self.held_out >= 0, f"held_out must be 0 or more, not {self.held_out}")
        require(not (self.eval and self.held_out), "set eval or held_out, not both")
        require(not (self.template and self.prompt_field), "set template or prompt_field, not both")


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


class LogSection(Section, frozen=True):
    """Where metrics go, beside the run folder's metrics.jsonl.

    Attributes:
        tensorboard: Writes TensorBoard's files to the run folder.
        wandb_project: Logs to this project of Weights & Biases.
    """

    tensorboard: bool = False
    wandb_project: str | None = None


class TeacherSection(Section, frozen=True):
    """A model to distil from.

    Attributes:
        url: A running engine, with its key in ROLLOUT_API_KEY.
        model: Its folder or hub name, if the engine does not name that.
    """

    url: str | None = None
    model: str | None = None


class Config(Section, frozen=True, kw_only=True):
    """A training run's settings. The keys of `schedule` are written at the top, or under [stream].

    Attributes:
        model: Required. A Hugging Face folder or hub name.
        reward: Scores one turn: math, last_number, exact, regex=PATTERN, model=NAME or file.py:function.
        reward_timeout: Runs the reward in worker processes, with this many seconds for each call.
        agent: In place of `reward`, your own agent, as file.py:function.
        advantage: In place of trainer.algorithm, your own advantages, as file.py:function.
        policy_loss: In place of the clipped loss, your own, as file.py:function.
        eval_sets: Further held-out tasks by name, each with its own metrics, like {math = "math.jsonl"}.
    """

    model: str
    reward: str | None = None
    reward_timeout: float | None = None
    agent: str | None = None
    advantage: str | None = None
    policy_loss: str | None = None
    eval_sets: dict[str, Source] = {}
    tasks: TasksSection
    sampling: Sampling = Sampling()
    eval_sampling: Sampling = Sampling()
    schedule: Schedule
    client: ClientSection = ClientSection()
    teacher: TeacherSection = TeacherSection()
    log: LogSection = LogSection()
    engine: EngineSpec
    trainer: TrainerSpec

    def __post_init__(self) -> None:
        require(self.reward or self.agent or self.teacher.url, "the key 'reward' is missing: set it, or 'agent'")
        require(self.teacher.url or not self.teacher.model, "teacher.url is missing: start one with rollout serve")
        require(self.sampling.temperature > 0, "sampling.temperature must be above 0 for training")
        require(
            self.trainer.algorithm == "ppo" or self.advantage or self.schedule.group_size > 1,
            f"{self.trainer.algorithm} compares the samples of a group: set stream.group_size to 2 or more",
        )

    def agent_config(self) -> AgentConfig:
        return AgentConfig(self.agent, self.reward, self.reward_timeout, self.tasks.prompt_field, self.tasks.system)

    def task_reader(self) -> TaskReader:
        return TaskReader(
            self.agent_config(),
            self.model,
            self.client.chat_template,
            self.engine.max_model_len,
            self.tasks.template,
            self.tasks.max_prompt_tokens,
            self.tasks.overlong == "skip",
        )
