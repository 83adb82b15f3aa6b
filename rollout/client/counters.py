"""What the client counts."""

from dataclasses import dataclass


@dataclass
class Counters:
    """Totals since the client opened."""

    requests: int = 0
    retries: int = 0
    # Replies whose compact field was malformed, and whose standard fields were read instead.
    compact_fallbacks: int = 0
    # Completions whose text was decoded here.
    local_decodes: int = 0
    # Completions that an engine ended for their length before max_tokens.
    cut_short: int = 0
    # Times that an engine was removed from the pool, and that one was restarted.
    engine_faults: int = 0
    restarts: int = 0
    # Requests that left a straggler, to continue on another engine.
    moved: int = 0
