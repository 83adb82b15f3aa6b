"""Every error that this project raises on purpose."""

import difflib
import re
from collections.abc import Iterable

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


class RolloutError(Exception):
    """The base of every deliberate error. Its message names the cause and, where there is one, the fix."""


class InputError(RolloutError, ValueError):
    """An argument, setting or file cannot be used."""


class ContextFullError(InputError):
    """A prompt leaves no room for a reply."""

    # OpenAI's name for it. The endpoint puts it in the message too, which survives any SDK's wrapping.
    code = "context_length_exceeded"


class TemplateError(InputError):
    """The model's chat template cannot do what is asked of it."""


class EngineError(RolloutError):
    """An engine failed, in a way that another try might not."""


class ReplyError(EngineError):
    """An engine's reply has no valid form."""


class UnreachableError(EngineError):
    """An engine takes no connections, or does not answer on them."""


class WrongVersionError(EngineError):
    """An engine no longer holds the weights that it was given."""


class RefusedError(RolloutError):
    """An engine refused a request, and would refuse it again."""


class NotServedError(RefusedError):
    """An engine would refuse any request on this route, or with this key."""


class WeightUpdateError(RolloutError):
    """An engine could not be shown to hold the weights that it was given."""


class LaunchError(RolloutError):
    """An engine or a trainer could not start."""


class RewardError(RolloutError):
    """A reward is not a usable score."""


class StorageError(RolloutError):
    """A file could not be written."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise InputError(message)


def last_line(traceback: str) -> str:
    """For a terminal. An error may quote a model, whose control characters must not act there."""
    return printable(traceback.strip().rpartition("\n")[2])


def failure_cause(traceback: str) -> str:
    """The last exception's type and first line, without the numbers that would tell like failures apart."""
    raised = re.findall(r"^[ +|]+.*\n([A-Za-z_][\w.]*(?::.*)?)$", traceback, re.MULTILINE)
    kind, colon, message = (raised[-1] if raised else last_line(traceback)).partition(":")
    return printable(kind.rpartition(".")[2] + colon + re.sub(r"\d+(?:\.\d+)*", "N", message))[:120]


def printable(text: str) -> str:
    return _CONTROL.sub(lambda match: repr(match[0])[1:-1], text)


def suggest(name: str, valid: Iterable[str]) -> str:
    """The end of a message about a misspelt name: the nearest valid one, or else all of them."""
    names = sorted(valid)
    nearest = difflib.get_close_matches(name.lower(), names, n=1)
    return f"Did you mean {nearest[0]!r}?" if nearest else f"Choose from: {', '.join(names)}."
