"""Describes the agent and the trainer's functions that a program passes to `train`, to compare them on resuming.

A program may capture a port, a key or a counter, which differ each time that it runs. So only names, and the settings
that an object declares, must stay the same. Code and captured values are saved as hashes, for a warning.
"""

import functools
import hashlib
import inspect
import logging
import re
import sys
from collections.abc import Iterator, Mapping
from enum import Enum
from pathlib import Path, PurePath
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from rollout.client.core import AnyClient, core_of
from rollout.rewards.groups import PerGroup
from rollout.rewards.isolation import Isolated

# Arguments of the built-in agents that may change, as every timeout may.
TIMEOUTS = ("max_seconds",)
# Bytecode differs between Python's versions, so only hashes from the same one are compared.
PYTHON = f"Python {sys.version_info.major}.{sys.version_info.minor}"
MAX_DEPTH = 12

_PLAIN = (type(None), bool, int, float, str)


class Description:
    """What is known of some functions and objects, by dotted names such as agent.reward.

    Attributes:
        settings: What must stay the same.
        hashes: Of each function's code, with the values that it refers to.
        unknown: What cannot be compared at all.
    """

    def __init__(self) -> None:
        self.settings: dict[str, Any] = {}
        self.hashes: dict[str, str] = {}
        self.unknown: list[str] = []

    def add(self, key: str, value: Any) -> None:
        if isinstance(value, Isolated | PerGroup):
            self.add(key, value.function if isinstance(value, PerGroup) else inspect.unwrap(value, stop=_is_bare))
        elif isinstance(value, _PLAIN):
            self.settings[key] = value
        elif isinstance(value, PurePath | Enum):
            self.settings[key] = str(value)
        elif isinstance(value, list | tuple) and all(isinstance(item, _PLAIN) for item in value):
            self.settings[key] = list(value)
        elif isinstance(value, list | tuple):
            self.settings[key] = f"a list of {len(value)}"
            self.add_all(key, {str(index): item for index, item in enumerate(value)})
        elif isinstance(value, Mapping):
            self.settings[key] = sorted(map(str, value))
            self.add_all(key, value)
        elif isinstance(value, AnyClient):
            self.settings[key] = core_of(value).model.name
        elif callable(value):
            self.add_function(key, value)
        else:
            self.unknown.append(f"{key} (a {type(value).__name__})")

    def add_all(self, key: str, values: Mapping[str, Any]) -> None:
        for name, value in values.items():
            self.add(f"{key}.{name}", value)

    def add_function(self, key: str, function: Any, name_key: str | None = None) -> None:
        """`name_key` is where the function's own name goes, if not at `key`."""
        self.settings[name_key or key] = name = _name(function)
        if (declared := getattr(function, "fixed_settings", None)) is not None:
            self.add_all(key, declared)
        elif _is_ours(function):
            self.add_all(key, _factory_arguments(function))
        else:
            digest = _Digest()
            self.hashes[f"{key} on {PYTHON}"] = _hash(digest.of(function))
            self.unknown += [f"the {kind} that {key} uses" for kind in sorted(digest.unknown)]
            # A lambda has no name but its code.
            if isinstance(function, FunctionType) and name.endswith("<lambda>"):
                self.settings[f"the code of {key} on {PYTHON}"] = _hash(_code(function.__code__))


def _is_bare(function: Any) -> bool:
    return not isinstance(function, Isolated)


def _is_ours(function: Any) -> bool:
    return isinstance(function, FunctionType) and function.__globals__["__name__"].startswith("rollout.")


def _name(function: Any) -> str:
    """Without its folder, which may move. A script's or a notebook's functions go without their file, too."""
    if isinstance(function, functools.partial):
        return _name(function.func)
    if _is_ours(function):
        return str(function.__qualname__.partition(".")[0])
    function = inspect.unwrap(function)
    name = str(getattr(function, "__qualname__", type(function).__qualname__))
    has_file = isinstance(function, FunctionType) and function.__module__ != "__main__"
    return f"{Path(function.__code__.co_filename).name}:{name}" if has_file else name


def _factory_arguments(function: FunctionType) -> dict[str, Any]:
    """What one of our factories, such as `single_turn`, was given: its parameters among the captured variables."""
    factory_name, is_nested, _ = function.__qualname__.partition(".<locals>.")
    if not is_nested:
        return {}
    parameters = inspect.signature(function.__globals__[factory_name]).parameters
    arguments, functions = {}, [function]
    for current in functions:
        for name, value in _captured(current):
            if name in parameters:
                arguments[name] = value
            elif _is_ours(value) and value.__qualname__.startswith(f"{factory_name}.") and value not in functions:
                functions.append(value)
    return {name: arguments[name] for name in parameters if name in arguments and name not in TIMEOUTS}


def _captured(function: FunctionType) -> Iterator[tuple[str, Any]]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            yield name, cell.cell_contents
        # A variable that has no value yet.
        except ValueError:
            continue


class _Digest:
    """Turns a function, with what it refers to, into data that is the same in every process."""

    def __init__(self) -> None:
        self.unknown: set[str] = set()
        self._seen: dict[int, object] = {}
        self._home: dict[str, Any] | None = None

    def of(self, value: Any, depth: int = 0) -> Any:
        if isinstance(value, (*_PLAIN, bytes, complex, PurePath, Enum, range)):
            return repr(value)
        if isinstance(value, re.Pattern):
            return value.pattern, value.flags
        if isinstance(value, ModuleType | type | logging.Logger) or inspect.isbuiltin(value):
            return getattr(value, "__name__", "").rpartition(".")[2]
        if isinstance(value, set | frozenset) and depth < MAX_DEPTH:
            return sorted(repr(self.of(item, depth + 1)) for item in value)
        if id(value) in self._seen:
            return "as before"
        parts = self._parts(value, is_root=not depth) if depth < MAX_DEPTH else None
        if parts is None:
            self.unknown.add(type(value).__name__)
            return type(value).__name__
        if not isinstance(value, tuple):
            self._seen[id(value)] = value
        return [self.of(part, depth + 1) for part in parts]

    def _parts(self, value: Any, is_root: bool) -> list[Any] | None:
        match value:
            case list() | tuple():
                return list(value)
            case dict():
                return list(value.items())
            case functools.partial():
                return [value.func, value.args, value.keywords]
            case MethodType():
                return [value.__func__, getattr(value.__self__, "__dict__", value.__self__)]
            case PerGroup():
                return [value.function]
            case FunctionType() if _is_ours(value):
                return [_name(value), _factory_arguments(value)]
            case FunctionType():
                return self._function_parts(value)
        if (declared := getattr(value, "fixed_settings", None)) is not None:
            return [dict(declared)]
        if callable(value) and hasattr(value, "__wrapped__"):
            return [value.__wrapped__]
        if is_root and hasattr(value, "__dict__"):
            return [type(value).__call__, vars(value)]
        return None

    def _function_parts(self, function: FunctionType) -> list[Any]:
        own = [
            repr(_code(function.__code__)),
            function.__defaults__,
            function.__kwdefaults__,
            dict(_captured(function)),
        ]
        # The globals of other modules lead into whole libraries.
        if self._home is None:
            self._home = getattr(inspect.unwrap(function), "__globals__", {})
        if function.__globals__ is not self._home:
            return own
        return [*own, {name: self._home[name] for name in _names(function.__code__) if name in self._home}]


def _code(code: CodeType) -> list[Any]:
    """What the code does, without its file and its line numbers."""
    constants = [
        _code(item) if isinstance(item, CodeType) else sorted(map(repr, item)) if isinstance(item, frozenset) else item
        for item in code.co_consts
    ]
    return [code.co_code, code.co_names, constants]


def _names(code: CodeType) -> list[str]:
    inner = (name for item in code.co_consts if isinstance(item, CodeType) for name in _names(item))
    return [*code.co_names, *inner]


def _hash(data: Any) -> str:
    return hashlib.blake2b(ascii(data).encode(), digest_size=8).hexdigest()
