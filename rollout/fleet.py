"""Where the engines are, and how weights reach them."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol, runtime_checkable
from urllib.parse import urlsplit

from rollout.errors import InputError, require


@dataclass(frozen=True)
class Endpoint:
    """One engine. `dtype`, where known, sets how closely its logprobs must match a trainer's."""

    url: str
    api_key: str | None = field(default=None, repr=False)
    dtype: str | None = None
    # For engines whose control routes have a key of their own.
    admin_key: str | None = field(default=None, repr=False)


@runtime_checkable
class Fleet(Protocol):
    """Engines that serve one model."""

    def endpoints(self) -> Sequence[Endpoint]: ...

    def stage_weights(self, folder: Path) -> AbstractContextManager[Sequence[str]]:
        """Makes a Hugging Face folder readable by every engine while the context is open.

        Gives the path for each endpoint, in their order. It may block: the client calls it in a thread.
        """
        ...


class UrlFleet:
    """Engines that someone else runs, and that see the same files as the client."""

    def __init__(self, urls: str | Sequence[str], api_key: str | None = None, admin_key: str | None = None) -> None:
        urls = [urls] if isinstance(urls, str) else urls
        require(urls, "no engine was given: pass a URL, several, or the result of launch()")
        self._endpoints = [
            Endpoint(url, api_key, admin_key=admin_key) for url in dict.fromkeys(map(_server_root, urls))
        ]

    def endpoints(self) -> Sequence[Endpoint]:
        return self._endpoints

    @contextmanager
    def stage_weights(self, folder: Path) -> Iterator[Sequence[str]]:
        yield [str(folder)] * len(self._endpoints)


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
