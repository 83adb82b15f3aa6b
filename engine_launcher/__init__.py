"""Runs inference engines in Ray actors."""

from engine_launcher.cluster.connection import ray_cluster
from engine_launcher.fleet import launch
from engine_launcher.spec import EngineSpec

__all__ = ["EngineSpec", "launch", "ray_cluster"]
