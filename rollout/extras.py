"""Checks for optional dependencies."""

import importlib.util

from rollout.errors import require


def require_package(module: str, feature: str) -> None:
    """Raises unless `module` is installed, with a message that names what `feature` needs."""
    require(importlib.util.find_spec(module), install_hint(module, feature))


def install_hint(module: str, feature: str) -> str:
    return f"{feature} needs {module}: run pip install {module.replace('_', '-')}"
