"""The client's connection limits, timeouts and retries."""

import msgspec

from rollout.errors import require, require_finite


class Limits(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The client's pool, deadlines and retries. Times are in seconds.

    Attributes:
        requests_per_engine: Requests in flight on one engine. More wait in the client.
        requests_per_batch: Requests that share one POST, where an engine takes batches. 1 sends each alone.
        keepalive: How long an idle socket is kept: less than the 5 s after which engines close it.
        connect_timeout: For opening a connection.
        request_timeout: For one attempt, from when it leaves the client's queue.
        control_timeout: For a pause, a weight update or another control call, ours or someone else's.
        stall_timeout: How long an engine with requests may make no progress before it counts as frozen.
        outage_timeout: How long requests wait while no engine is healthy. Restarts are waited for in any case.
        retries: Further attempts of a request that gained no token.
        backoff: The wait before the first retry. It doubles with each.
        score_tokens: Tokens that one engine is asked to score at once.
        reply_bytes: The largest reply, or line of a flushed one, that is read.
        straggler_ratio: An engine that is this many times as slow as its peers loses its work. `inf` ignores speed.
    """

    requests_per_engine: int = 256
    keepalive: float = 3.0
    connect_timeout: float = 30.0
    request_timeout: float = 3600.0
    control_timeout: float = 600.0
    stall_timeout: float = 120.0
    outage_timeout: float = 60.0
    retries: int = 4
    backoff: float = 0.5
    score_tokens: int = 16384
    reply_bytes: int = 256 * 2**20
    requests_per_batch: int = 32
    straggler_ratio: float = 4.0

    def __post_init__(self) -> None:
        unlimited = "request_timeout", "stall_timeout", "outage_timeout", "retries", "straggler_ratio"
        require_finite(msgspec.structs.asdict(self), unlimited)
        timeouts = ("connect_timeout", "request_timeout", "control_timeout", "stall_timeout")
        for name in ("requests_per_engine", "requests_per_batch", "score_tokens", "reply_bytes", *timeouts):
            require(getattr(self, name) > 0, f"{name} must be above 0, not {getattr(self, name)}")
        for name in ("keepalive", "outage_timeout", "retries", "backoff"):
            require(getattr(self, name) >= 0, f"{name} must be 0 or more, not {getattr(self, name)}")
        require(self.straggler_ratio >= 2, f"straggler_ratio must be 2 or more, not {self.straggler_ratio}")


def backoff_seconds(limits: Limits, failures: int) -> float:
    """The exponential backoff after this many consecutive failures."""
    return limits.backoff * 2.0 ** min(failures - 1, 30)
