"""Writes a run as one HTML file, with as many of its groups as a browser opens with ease."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from rollout.errors import InputError, require
from rollout.runs.atomic import staged
from rollout.runs.parts import UNREADABLE, open_part, run_starts, spans_from
from rollout_cli.viewer.groups import COLUMNS, describe_group
from rollout_cli.viewer.page import SIGNATURE, render_page
from rollout_cli.viewer.run import Run

MAX_EPISODES = 4000
MAX_TOKENS = 500_000
# The two limits above are approximate, from averages. This one is strict.
MAX_BYTES = 40_000_000


def save_page(run: Run, target: Path) -> tuple[int, int]:
    """Writes the page to `target`, and returns how many groups it holds and how many the run has."""
    try:
        require(
            not target.exists() or _is_saved_page(target),
            f"{target} exists and was not written by `rollout view`: choose another file",
        )
        with staged(target) as partial:
            groups, size = [], 0
            for group in map(msgspec.json.encode, _evenly_spaced_groups(run)):
                if size + len(group) <= MAX_BYTES:
                    groups.append(msgspec.Raw(group))
                    size += len(group)
            # Last, so that they name the parts that turned out to be damaged.
            totals = run.totals()
            saved = {"overview": run.overview(), "totals": totals, "groups": groups}
            partial.write_bytes(render_page(msgspec.json.encode(saved)))
    except OSError as error:
        raise InputError(f"cannot write {target}: {error.strerror}") from None
    return len(groups), totals["groups"]


def _evenly_spaced_groups(run: Run) -> Iterator[dict[str, Any]]:
    parts = {path: counts for path in run.parts() if (counts := run.counter.count(path)) and counts.groups}
    if not parts:
        return
    groups, episodes, tokens = np.sum([(part.groups, part.episodes, part.tokens) for part in parts.values()], axis=0)
    share = min(1, MAX_EPISODES / episodes, MAX_TOKENS / tokens)
    chosen = set(np.linspace(0, groups - 1, max(1, int(groups * share))).round().astype(int).tolist())
    text, passed = run.token_text(), 0
    for path, counts in parts.items():
        indices = [index for index in range(counts.groups) if passed + index in chosen]
        passed += counts.groups
        if not indices:
            continue
        try:
            with open_part(path) as part:
                part.verify()
                spans = spans_from(run_starts(part.columns("group_id")["group_id"]), part.rows)
                # The run may have replaced the part with a shorter one since it was counted.
                for records in part.records((spans[index] for index in indices if index < len(spans)), COLUMNS):
                    yield describe_group(records, None, text)
        except UNREADABLE:
            run.counter.report_unreadable(path)


def _is_saved_page(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return SIGNATURE.encode() in file.read(512)
