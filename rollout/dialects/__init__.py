"""Chooses how to speak to an engine."""

from rollout.dialects.base import Dialect, Preferences, Request
from rollout.dialects.vllm import VllmDialect
from rollout.errors import InputError, suggest

__all__ = ["Dialect", "Preferences", "Request", "find_dialect"]

# The embedded engine speaks vLLM's dialect, and that one finds out for itself what a server offers.
_DIALECTS: dict[str, type[Dialect]] = {"auto": VllmDialect, "vllm": VllmDialect, "embedded": VllmDialect}


def find_dialect(name: str) -> type[Dialect]:
    if name not in _DIALECTS:
        raise InputError(f"unknown engine {name!r}. {suggest(name, _DIALECTS)}")
    return _DIALECTS[name]
