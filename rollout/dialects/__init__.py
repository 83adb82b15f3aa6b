"""The wire protocol of each kind of engine: its routes, its requests and how its replies are parsed.

Only an engine's dialect knows its routes. A reply's ids and logprobs are validated, and never filled in, padded or
clamped. The names exported here are what a dialect from another package needs.
"""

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
