"""Runs the official vLLM without a GPU. Only the worker is ours: the server, core, scheduler and cache are vLLM's.

With PACED_STEP_SECONDS, a step takes that long and its tokens are made up. Otherwise transformers runs the model.
"""


def register():
    return "paced_platform.PacedPlatform"
