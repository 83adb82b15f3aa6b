"""Where the engines are, how weights reach them, and how they share a machine with a trainer."""

import fcntl
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol, runtime_checkable
from urllib.parse import quote, urlsplit

from rollout.errors import EngineError, InputError, require
from rollout.redaction.keys import remember_key

# For the processes of one engine or trainer, which talk to each other on one machine.
LOOPBACK_COLLECTIVES = dict.fromkeys(
    ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), "lo0" if sys.platform == "darwin" else "lo"
)


def collective_interfaces(environment: Mapping[str, str]) -> dict[str, str]:
    """The network interfaces for gloo and NCCL: those that `environment` names, or else loopback."""
    return {name: environment.get(name) or loopback for name, loopback in LOOPBACK_COLLECTIVES.items()}


@contextmanager
def gpu_lock(ray_context: Any, gpu_ids: Iterable[str]) -> Iterator[None]:
    """Waits for, and holds, the right to change how much memory is free on these GPUs of this Ray node.

    A starting engine sizes its cache by the whole GPU's free memory, so it is charged for what a neighbour allocates
    meanwhile. File locks need no coordinator, and end with their process.
    """
    with ExitStack() as stack:
        # In one order, so that two holders never wait for each other.
        for gpu in sorted(set(gpu_ids)):
            session = Path(ray_context.get_temp_dir(), ray_context.get_session_name())
            path = session / f"rollout-{ray_context.get_node_id()}-gpu-{quote(gpu, safe='')}.lock"
            lock = stack.enter_context(path.open("a"))
            fcntl.flock(lock, fcntl.LOCK_EX)
            # Closing would not release it while a process that was forked meanwhile lives.
            stack.callback(fcntl.flock, lock, fcntl.LOCK_UN)
        yield


@dataclass(frozen=True)
class Endpoint:
    """One engine's address and keys. `dtype`, where known, sets how closely its logprobs must match a trainer's."""

    url: str
    api_key: str | None = field(default=None, repr=False)
    dtype: str | None = None
    # For engines whose control routes have a key of their own.
    admin_key: str | None = field(default=None, repr=False)
    # Where the client finds the model's config and tokenizer, if not where the engine read them.
    model: str | None = None

    def __post_init__(self) -> None:
        for key in filter(None, (self.api_key, self.admin_key)):
            remember_key(key)
            require(key.isprintable(), "an API key has a line break or another control character in it: remove that")


@runtime_checkable
class Fleet(Protocol):
    """Engines that serve one model."""

    can_restart: bool

    def endpoints(self) -> Sequence[Endpoint]: ...

    def room_for_weights(self, size: int) -> Path | None:
        """A fast directory, such as shared memory, with room for `size` bytes of weights, or None.

        Files that are written there must not change.
        """
        ...

    def stage_weights(self, folder: Path) -> AbstractContextManager[Callable[[int], str]]:
        """Keeps a Hugging Face folder's weights available while the context is open: until newer ones are in use.

        Yields a function from an endpoint's index to the path where that engine can read them. It raises
        `EngineError` if they cannot be put there. Both may block: the client calls them in threads.
        """
        ...

    def restart(self, index: int) -> Endpoint:
        """Replaces an engine with a new one that has the starting weights, and blocks until that is ready."""
        ...


@runtime_checkable
class PlacedFleet(Protocol):
    """What a fleet on Ray also tells this project's own code."""

    # The name of each weight that the engines hold apart, with that of the weight to which the model ties it.
    _ties: Mapping[str, str]

    def _place_of(self, index: int) -> tuple[str, list[str]]:
        """An engine's Ray node, and its GPUs there."""
        ...


class UrlFleet:
    """Engines that someone else runs, and that see the same files as the client."""

    can_restart = False

    def __init__(self, urls: str | Sequence[str], api_key: str | None = None, admin_key: str | None = None) -> None:
        urls = [urls] if isinstance(urls, str) else urls
        require(urls, "no engine was given: pass a URL, several, or the result of launch()")
        self._endpoints = [
            Endpoint(url, api_key, admin_key=admin_key) for url in dict.fromkeys(map(_server_root, urls))
        ]

    def endpoints(self) -> Sequence[Endpoint]:
        return self._endpoints

    def room_for_weights(self, size: int) -> Path | None:
        return None

    @contextmanager
    def stage_weights(self, folder: Path) -> Iterator[Callable[[int], str]]:
        staged = _weight_files(folder)

        def path_for(index: int) -> str:
            if _weight_files(folder) != staged:
                raise EngineError(f"the weights in {folder} are gone or have changed since they were loaded")
            return str(folder)

        yield path_for

    def restart(self, index: int) -> Endpoint:
        raise EngineError("an engine that is given by URL cannot be restarted from here")


def _weight_files(folder: Path) -> dict[Path, tuple[int, int]]:
    return {file: (file.stat().st_size, file.stat().st_mtime_ns) for file in folder.glob("*.safetensors")}


def _server_root(url: str) -> str:
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except (ValueError, AttributeError):
        valid = False
    if not valid:
        raise InputError(f"{url!r} is not an engine's URL: write it like http://127.0.0.1:8000")
    require("@" not in parts.netloc, "an engine's URL cannot hold a password: pass it as the API key")
    # OpenAI clients are given the /v1 address, so people tend to have that one at hand.
    return url.rstrip("/").removesuffix("/v1")
