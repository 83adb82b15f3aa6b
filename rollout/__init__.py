"""Collects token ids and logprobs from inference engines, as trajectories for reinforcement learning."""

from rollout.agents import single_turn, tool_loop
from rollout.blocking import BlockingClient
from rollout.client import Client
from rollout.episodes import collect
from rollout.errors import ContextFullError, RolloutError
from rollout.fleet import Endpoint, Fleet
from rollout.records import Completion, Conversation, Row, Scores, Task, Trajectory
from rollout.rewards.names import load_reward
from rollout.sampling import Sampling
from rollout.saved_runs import best_chats, read_run, rescore
from rollout.session import Session
from rollout.stream import Stream
from rollout.task_files import read_tasks
from rollout.task_order import Position
from rollout.teacher import with_teacher
from rollout.transport import Limits

__all__ = [
    "BlockingClient",
    "Client",
    "Completion",
    "ContextFullError",
    "Conversation",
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
    "best_chats",
    "collect",
    "load_reward",
    "read_run",
    "read_tasks",
    "rescore",
    "single_turn",
    "tool_loop",
    "with_teacher",
]
