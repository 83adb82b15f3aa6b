"""The pytest suite that an engine and its dialect must pass.

It compares logprobs, scores and weight updates with a transformers forward pass, and skips what the dialect does not
implement. It needs pytest, and downloads nothing: its models are tiny and random.
"""

import pytest

pytest.register_assert_rewrite("engine_launcher.conformance.suite")

from engine_launcher.conformance.suite import EngineConformance  # noqa: E402

__all__ = ["EngineConformance"]
