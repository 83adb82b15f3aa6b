"""How benchmarks print their figures."""

import os
import platform
import statistics
from collections.abc import Sequence


def print_machine() -> None:
    print(f"{platform.machine()}, {os.cpu_count()} cores, Python {platform.python_version()}")


def spread(values: Sequence[float], digits: int = 2) -> str:
    return f"{statistics.median(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"


def print_ratio(name: str, values: Sequence[float], peers: Sequence[float], target: str) -> None:
    """Prints `values` over `peers`. Ratios are taken round by round, because the machine's speed drifts."""
    ratios = [value / peer for value, peer in zip(values, peers, strict=True)]
    print(f"{name}: {spread(ratios, 3)}; target {target}")
