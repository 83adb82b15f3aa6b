"""Finds a reward, or any function of the user's, by its name."""

import importlib
import importlib.util
import inspect
import re
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any, cast

import cloudpickle

from rollout.errors import InputError, require, suggest
from rollout.extras import require_package
from rollout.rewards.adapters import from_trl, from_verl
from rollout.rewards.builtin.matching import exact, regex
from rollout.rewards.builtin.numbers import last_number
from rollout.rewards.builtin.symbolic import math
from rollout.rewards.values import Reward

BUILT_IN: dict[str, Reward] = {"math": math, "last_number": last_number, "exact": exact}


def load_reward(name: str, *, prompt_field: str | None = None) -> Reward:
    """Loads a reward by a built-in name, `regex=PATTERN`, `module:function` or `file.py:function`.

    Put `trl=` or `verl=` before a function that was written for one of those.
    """
    kind, _, argument = name.partition("=")
    if kind == "regex" and argument:
        return regex(argument)
    if kind == "trl":
        return from_trl(load_function(argument, "reward"), prompt_field=prompt_field)
    if kind == "verl":
        return from_verl(load_function(argument, "reward"))
    if ":" not in name:
        hint = f"{suggest(name, BUILT_IN)} Name your own as file.py:function."
        require(name in BUILT_IN, f"unknown reward {name!r}. {hint}")
        if name == "math":
            require_package("math_verify", "the math reward")
        return BUILT_IN[name]
    return load_function(name, "reward", ("task", "completion"))


def load_function(name: str, role: str, parameters: tuple[str, ...] | None = None) -> Callable[..., Any]:
    source, _, function_name = name.rpartition(":")
    require(source, f"{role} {name!r}: write it as file.py:function or module:function")
    try:
        module = _import_file(Path(source), role) if source.endswith(".py") else _import_module(source)
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"{role} {name!r}: importing {source} raised {type(error).__name__}: {error}") from None
    function = getattr(module, function_name, None)
    if not callable(function):
        functions = [key for key, value in vars(module).items() if inspect.isfunction(value)]
        hint = suggest(function_name, functions) if functions else "It defines none."
        raise InputError(f"{role} {name!r}: {source} has no function {function_name!r}. {hint}")
    if parameters:
        try:
            inspect.signature(function).bind(*parameters)
        except (TypeError, ValueError):
            raise InputError(f"{role} {name!r} must take the arguments ({', '.join(parameters)})") from None
    return cast(Callable[..., Any], function)


def with_file(function: str, change: Callable[[str], object]) -> str:
    """A function's name with another path for its file, if it names one."""
    match = re.fullmatch(r"(?!regex=)(trl=|verl=|)(.+\.py):(.*)", function)
    return f"{match[1]}{change(match[2])}:{match[3]}" if match else function


def _import_module(name: str) -> ModuleType:
    # As `python` would. An installed command does not look in the working directory by itself.
    sys.path.append(str(Path.cwd()))
    return importlib.import_module(name)


def _import_file(path: Path, role: str) -> ModuleType:
    require(path.is_file(), f"{role}: {path} does not exist")
    # For the modules in the same folder.
    sys.path.append(str(path.parent.resolve()))
    importlib.invalidate_caches()
    # By its own name where that finds it, so that a worker process can import it too.
    named = importlib.util.find_spec(path.stem) if path.stem.isidentifier() and path.stem != "__main__" else None
    if named and named.origin and Path(named.origin).resolve() == path.resolve():
        return importlib.import_module(path.stem)
    spec = importlib.util.spec_from_file_location(f"rollout_{role}_{path.stem}", path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    # A worker process could not import it by that name.
    cloudpickle.register_pickle_by_value(module)
    spec.loader.exec_module(module)
    return module
