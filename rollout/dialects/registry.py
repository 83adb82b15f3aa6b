"""Finds the dialect of an engine, among ours and those that other packages register."""

import logging
from collections.abc import Sequence
from importlib.metadata import entry_points

from rollout.dialects.base import Dialect, Preferences
from rollout.dialects.http import Link
from rollout.dialects.sglang import SglangDialect
from rollout.dialects.vllm import CompactDialect, GenerateDialect
from rollout.dialects.vllm_completions import CompletionsDialect
from rollout.errors import InputError, RefusedError, suggest

ENTRY_POINT_GROUP = "rollout.dialects"
# Each in order of preference.
BUILT_IN: dict[str, list[type[Dialect]]] = {
    "embedded": [CompactDialect],
    "sglang": [SglangDialect],
    "vllm": [CompactDialect, GenerateDialect, CompletionsDialect],
    "vllm-generate": [GenerateDialect],
    "vllm-completions": [CompletionsDialect],
}

log = logging.getLogger(__name__)


def find_dialects(name: str) -> list[type[Dialect]]:
    """The dialects that an engine of this kind may speak, in the order to try them."""
    if name in BUILT_IN:
        return BUILT_IN[name]
    outside = {point.name: point for point in entry_points(group=ENTRY_POINT_GROUP)}
    if name != "auto" and name not in outside:
        raise InputError(f"unknown engine {name!r}. {suggest(name, ['auto', *BUILT_IN, *outside])}")
    found = []
    for point in outside.values() if name == "auto" else [outside[name]]:
        try:
            found.append(point.load())
        except Exception as error:
            message = f"cannot load the dialect {point.name!r} from {point.value}: {error!r}"
            if name != "auto":
                raise InputError(message) from error
            log.warning("%s", message)
    # The completions route comes last, because many kinds of engine have one.
    built_in = dict.fromkeys(dialect for dialects in BUILT_IN.values() for dialect in dialects)
    return [*found, *built_in] if name == "auto" else found


async def open_dialect(candidates: Sequence[type[Dialect]], link: Link, preferences: Preferences) -> Dialect:
    for candidate in candidates:
        if dialect := await candidate.open(link, preferences):
            return dialect
    names = ", ".join(candidate.__name__ for candidate in candidates)
    raise RefusedError(f"it speaks none of {names}: check the URL, and the kind of engine that you named")
