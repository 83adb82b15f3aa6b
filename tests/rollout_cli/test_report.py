import traceback

import pytest

from rollout_cli.report import Report
from tests.support.trajectories import episode, row


def raised(error):
    try:
        raise error from KeyError("first")
    except Exception:
        return traceback.format_exc()


def test_pass_at_k_is_the_unbiased_estimate_without_the_failed_episodes():
    report = Report(pass_reward=0.5)
    report.add([episode(row([1], [2]), reward=reward) for reward in (0.5, 0.4, 0, 0)])
    report.add([episode(row([1], [2, 3, 4], finish_reason="length"), reward=0)] * 2 + [episode(error="e")] * 2)
    metrics = report.metrics()
    # Of the first task's 6 pairs, 3 hold its one passing sample. Only that task has 4 scored samples.
    assert [metrics[f"pass@{k}"] for k in (1, 2, 4)] == pytest.approx([1 / 8, 1 / 4, 1])
    assert report.lines()[3:6] == ["Length     mean 1.7, median 1, p99 3, max 3", "Truncated  33.3%", "Failed     2"]


def test_like_failures_are_counted_together_and_stay_text():
    report = Report(1)
    errors = [ValueError(f"row {number} says \x1b[2J[red]\ud83d\nand more") for number in (1, 22)] + [TimeoutError()]
    report.add([episode(row([1], [2])), *(episode(error=raised(error)) for error in errors)])
    assert report.lines()[-2:] == ["  2 x ValueError: row … says \\x1b[…J[red]\\ud83d", "  1 x TimeoutError"]
