"""The tests that an engine and its dialect must pass. It needs pytest, and downloads nothing."""

import pytest

pytest.register_assert_rewrite("engine_launcher.conformance.suite")

from engine_launcher.conformance.suite import EngineConformance  # noqa: E402

__all__ = ["EngineConformance"]
