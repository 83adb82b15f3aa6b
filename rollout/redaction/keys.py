"""The keys that this process knows: those it made, those it was given, and those in its environment."""

import os
import re
import secrets
from collections.abc import Iterator, Mapping
from urllib.parse import unquote

# Keys that we make are known by their form, in any process. There is one for each episode: too many to list.
OWN_KEY = re.compile(r"rollout-key-[0-9a-f]{48}")
URL_USER = re.compile(r"""://([^\s/?#'"<>\\]+)@""")
MIN_LENGTH = 8
MIN_WORD_LENGTH = 16

# Not every name that ends in "token": a tokenizer has an `eos_token`.
_NAME = r"api_?key|(?:admin|access|secret)_key|secret|password|(?:access|api|auth|session|hf|hub|gh|github)_token"
_KEY_NAME = re.compile(rf"(?:^|[_.])(?:{_NAME})$", re.IGNORECASE)
_FLAG = re.compile(r"^--([\w-]+)[=\n](?=(.+))", re.MULTILINE)

_given: set[str] = set()


def new_key() -> str:
    return f"rollout-key-{secrets.token_hex(24)}"


def remember_key(key: str) -> None:
    _given.add(key)


def remember_keys_in(settings: Mapping[str, object]) -> None:
    _given.update(list(_keys_in(settings)))


def known_keys() -> set[str]:
    """The keys to search text for. A placeholder such as "EMPTY" is none: removing it would garble other text."""
    # Another thread may remove a variable meanwhile.
    environment = {name: os.environ.get(name) for name in os.environ}
    keys = {key.strip() for key in (*_given.copy(), *_keys_in(environment))}
    return {
        key
        for key in keys
        if len(key) >= (MIN_WORD_LENGTH if key.isalpha() or key.isdecimal() else MIN_LENGTH)
        and not OWN_KEY.fullmatch(key)
    }


def _keys_in(value: object, name: str = "") -> Iterator[str]:
    """The values of settings and flags whose names say that they are keys, and the passwords in URLs."""
    if isinstance(value, Mapping):
        for inner_name, item in value.items():
            yield from _keys_in(item, str(inner_name))
    elif isinstance(value, list | tuple):
        yield from _keys_in("\n".join(item for item in value if isinstance(item, str)))
    elif isinstance(value, str):
        named = [(name, value), *_FLAG.findall(value)]
        yield from (key for name, key in named if _KEY_NAME.search(name.replace("-", "_")))
        if user := URL_USER.search(value.partition(" ")[0]):
            password = user[1].partition(":")[2]
            yield from (password, unquote(password))
