"""How to speak to each kind of engine. These names are also what a dialect from another package needs."""

from rollout.dialects.base import Dialect, Preferences, Request
from rollout.dialects.http import Link
from rollout.dialects.reply import LabelSpan, Reply
from rollout.errors import EngineError, RefusedError, ReplyError
from rollout.records import Scores

__all__ = [
    "Dialect",
    "EngineError",
    "LabelSpan",
    "Link",
    "Preferences",
    "RefusedError",
    "Reply",
    "ReplyError",
    "Request",
    "Scores",
]
