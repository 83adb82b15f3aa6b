"""Finds a reward function by its name."""

import importlib
import importlib.util
import inspect
import sys
from pathlib import Path
from types import ModuleType
from typing import cast

from rollout import rewards
from rollout.agents import Reward
from rollout.errors import InputError, require, suggest

BUILT_IN: dict[str, Reward] = {"math": rewards.math}


def load_reward(name: str) -> Reward:
    """A built-in name, `module:function` or `file.py:function`."""
    source, colon, function_name = name.rpartition(":")
    if not colon:
        require(
            name in BUILT_IN,
            f"unknown reward {name!r}. {suggest(name, BUILT_IN)} Name your own as file.py:function.",
        )
        return BUILT_IN[name]
    try:
        module = _import_file(Path(source)) if source.endswith(".py") else _import_module(source)
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"reward {name!r}: importing {source} raised {type(error).__name__}: {error}") from None
    function = getattr(module, function_name, None)
    if not callable(function):
        functions = [key for key, value in vars(module).items() if inspect.isfunction(value)]
        hint = suggest(function_name, functions) if functions else "It defines none."
        raise InputError(f"reward {name!r}: {source} has no function {function_name!r}. {hint}")
    try:
        inspect.signature(function).bind("task", "completion")
    except (TypeError, ValueError):
        raise InputError(f"reward {name!r} must take two arguments: (task, completion)") from None
    return cast(Reward, function)


def _import_module(name: str) -> ModuleType:
    # As `python` would. An installed command does not look in the working directory by itself.
    sys.path.append(str(Path.cwd()))
    return importlib.import_module(name)


def _import_file(path: Path) -> ModuleType:
    require(path.is_file(), f"reward: {path} does not exist")
    # For the modules that lie beside it.
    sys.path.append(str(path.parent.resolve()))
    spec = importlib.util.spec_from_file_location(f"rollout_reward_{path.stem}", path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
