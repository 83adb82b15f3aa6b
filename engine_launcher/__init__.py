"""Launches inference engines (vLLM, SGLang or the embedded one) in Ray actors, and stages weights for them.

Engines end with the `launch()` block, or with the driver, however that ends.
"""

from engine_launcher.cluster.connection import ray_cluster
from engine_launcher.fleet import launch
from engine_launcher.spec import EngineSpec

__all__ = ["EngineSpec", "launch", "ray_cluster"]
