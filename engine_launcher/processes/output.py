"""Copies a server's output to its log, without keys: SGLang, for one, prints its own as it starts."""

import contextlib
import os
import threading
from collections.abc import Mapping
from typing import IO

from rollout.redaction.keys import remember_keys_in
from rollout.redaction.redactor import Redactor

CHUNK_BYTES = 1 << 16
MAX_LINE_BYTES = 1 << 20
# A process that has left the server's group may keep its output open for ever.
DRAIN_SECONDS = 2.0


class OutputCopier:
    """Appends what comes from `pipe` to `log`, until it ends. It closes both. `environment` is the server's."""

    def __init__(self, pipe: IO[bytes], log: IO[bytes], environment: Mapping[str, str]) -> None:
        remember_keys_in(environment)
        self._redactor = Redactor()
        self._thread = threading.Thread(target=self._copy, args=(pipe, log), name="engine-output", daemon=True)
        self._thread.start()

    def drain(self) -> None:
        """Waits for the last output of a server that has ended."""
        self._thread.join(DRAIN_SECONDS)

    def _copy(self, pipe: IO[bytes], log: IO[bytes]) -> None:
        with pipe, log:
            pending = b""
            while chunk := os.read(pipe.fileno(), CHUNK_BYTES):
                pending += chunk
                # Whole lines only, as a key may arrive in two pieces. Progress bars end theirs with "\r".
                end = max(pending.rfind(b"\n"), pending.rfind(b"\r")) + 1
                if not end and len(pending) > MAX_LINE_BYTES:
                    end = pending.rfind(b" ") + 1 or len(pending)
                self._write(log, pending[:end])
                pending = pending[end:]
            self._write(log, pending)

    def _write(self, log: IO[bytes], lines: bytes) -> None:
        text = self._redactor.text(lines.decode(errors="surrogateescape"))
        # On a full disk the pipe must still be read, or the server would block.
        with contextlib.suppress(OSError):
            log.write(text.encode(errors="surrogateescape"))
