"""How to speak to each kind of engine. These names are also what a dialect from another package needs."""

from rollout.dialects.base import Dialect, Preferences, Request
from rollout.errors import EngineError, RefusedError, ReplyError
from rollout.records import Scores
from rollout.replies import LabelSpan, Reply
from rollout.transport import Link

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
