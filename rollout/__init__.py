"""Collects token ids and logprobs from inference engines, as trajectories for reinforcement learning."""

from rollout.agents import single_turn
from rollout.blocking import BlockingClient
from rollout.client import Client
from rollout.episodes import collect
from rollout.errors import RolloutError
from rollout.fleet import Endpoint, Fleet
from rollout.records import Completion, Row, Scores, Task, Trajectory
from rollout.reward_names import load_reward
from rollout.sampling import Sampling
from rollout.session import Session
from rollout.stream import Stream
from rollout.task_files import read_tasks
from rollout.task_order import Position
from rollout.transport import Limits

__all__ = [
    "BlockingClient",
    "Client",
    "Completion",
    "Endpoint",
    "Fleet",
    "Limits",
    "Position",
    "RolloutError",
    "Row",
    "Sampling",
    "Scores",
    "Session",
    "Stream",
    "Task",
    "Trajectory",
    "collect",
    "load_reward",
    "read_tasks",
    "single_turn",
]
