"""Reads task files and datasets into plain Python values."""

from rollout.task_files.hub import is_dataset_name
from rollout.task_files.reading import read_tasks
from rollout.task_files.text import read_text

__all__ = ["is_dataset_name", "read_tasks", "read_text"]
