"""Reads a run folder for the page's API. It never writes, and takes no lock."""

import os
import tomllib
from collections.abc import Iterator
from pathlib import Path
from threading import Event
from typing import Any

import msgspec

from rollout.errors import require
from rollout.redaction.redactor import Redactor
from rollout.runs.folder import part_number, part_split, saved_parts
from rollout.runs.parts import UNREADABLE, Record, open_part
from rollout_cli.viewer.charts import CURVES, TIMES, charts, read_history
from rollout_cli.viewer.counts import RunCounter, stamp
from rollout_cli.viewer.groups import COLUMNS, describe_group
from rollout_cli.viewer.search import Filters, matching_groups
from rollout_cli.viewer.token_text import TokenText, find_token_text

# A page ends with the group that reaches either.
PAGE_ROWS = 32
PAGE_TOKENS = 100_000


class Cursor(msgspec.Struct, frozen=True):
    """Where a page of groups starts. Unlike a page number, it stays valid while the run adds parts."""

    part: str | None = None
    row: int = 0


class Run:
    def __init__(self, folder: Path) -> None:
        require(folder.exists(), f"there is no folder {folder}")
        require(
            any((folder / name).exists() for name in ("identity.json", "metrics.jsonl", "trajectories")),
            f"{folder} is not a run folder: give the --out of `rollout train` or `rollout generate`",
        )
        self.folder = folder.resolve()
        self.counter = RunCounter()
        self._metrics = self.folder / "metrics.jsonl"
        self._token_text: TokenText | None = None

    def parts(self, until: Event | None = None) -> Iterator[Path]:
        """Yields the run's parts, newest first. Setting `until` cancels a scan that nobody waits for any more."""
        numbered = (path for path in saved_parts(self.folder) if path.name.partition("-")[0].isdecimal())
        for path in sorted(numbered, key=_order, reverse=True):
            if until and until.is_set():
                return
            yield path

    def token_text(self) -> TokenText | None:
        # A run that has only just started may save its tokenizer later.
        self._token_text = self._token_text or find_token_text(self.folder, self._model())
        return self._token_text

    def revision(self) -> dict[str, str]:
        """Fingerprints of the metrics and of the parts, which change when those do."""
        try:
            # A replaced part is a new file, and a listing tells that without a call for each.
            with os.scandir(self.folder / "trajectories") as entries:
                parts = frozenset((entry.name, entry.inode()) for entry in entries if not entry.name.startswith("."))
        except OSError:
            parts = frozenset()
        return {"metrics": str(stamp(self._metrics)), "parts": str(hash((parts, self.counter.reported())))}

    def overview(self) -> dict[str, Any]:
        history, damaged_lines = read_history(self.folder)
        return {
            "name": self.folder.name.encode(errors="replace").decode(),
            "model": Redactor().data(self._model()),
            "step": history[-1]["step"] if history else None,
            "curves": charts(history, CURVES),
            "times": charts(history, TIMES),
            "damaged_lines": damaged_lines,
        }

    def totals(self, until: Event | None = None) -> dict[str, Any]:
        return self.counter.totals(self.parts(until))

    def page(self, filters: Filters, start: Cursor, until: Event | None = None) -> dict[str, Any]:
        groups: list[dict[str, Any]] = []
        text, rows, tokens = self.token_text(), 0, 0
        for cursor, records, passing in self._find(filters, start, until):
            if rows >= PAGE_ROWS or tokens >= PAGE_TOKENS:
                return {"groups": groups, "next": cursor}
            groups.append(describe_group(records, passing, text))
            rows += len(records)
            tokens += sum(len(record.get("token_ids") or ()) for record in records)
        return {"groups": groups, "next": None}

    def _find(
        self, filters: Filters, start: Cursor, until: Event | None
    ) -> Iterator[tuple[Cursor, list[Record], set[int]]]:
        """Yields the matching groups from `start` on.

        It opens only as many parts as the caller consumes, so a first page is as quick for any length of run.
        """
        for path in self.parts(until):
            if (start.part and _order(path) > _order(Path(start.part))) or not _may_hold(path, filters):
                continue
            first_row = start.row if path.name == start.part else 0
            try:
                with open_part(path) as part:
                    matches = matching_groups(part, filters)
                    spans = [span for span in matches if span.start >= first_row]
                    if spans:
                        part.verify()
                    for span, records in zip(spans, part.records(spans, COLUMNS), strict=True):
                        yield Cursor(path.name, span.start), records, matches[span]
            except UNREADABLE:
                self.counter.report_unreadable(path)

    def _model(self) -> str | None:
        try:
            model = tomllib.loads((self.folder / "config.toml").read_text(encoding="utf-8")).get("model")
        except (OSError, ValueError):
            return None
        return model if isinstance(model, str) else None


def _order(path: Path) -> tuple[int, str]:
    # Numbers are padded with zeros, so this orders them without trusting a name that came in a request.
    return len(path.name.partition("-")[0]), path.name


def _may_hold(path: Path, filters: Filters) -> bool:
    split = part_split(path)
    # Only in training is a part's number its step.
    return filters.split in (None, split) and (split == "generate" or filters.step in (None, part_number(path)))
