"""Imports the user's files, also those that share their name with an installed package.

The user's folders go at the end of the import path. At its start, a file such as datasets.py would replace the
library for every package that imports it later.
"""

import ast
import hashlib
import importlib
import importlib.util
import logging
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType

import cloudpickle

from rollout.errors import require

log = logging.getLogger(__name__)


def import_module(name: str) -> ModuleType:
    """Imports a module from the working directory, as `python` would, or else an installed one."""
    folder = Path.cwd().resolve()
    _add_to_path(folder)
    return _import_from(folder, name) if _source(folder, name) else importlib.import_module(name)


def import_file(path: Path, role: str) -> ModuleType:
    require(path.is_file(), f"{role}: {path} does not exist")
    folder = path.parent.resolve()
    _add_to_path(folder)
    _warn_about_hidden_imports(folder, path)
    # By its own name where that finds it, so that a worker process can import it too.
    if path.stem.isidentifier() and _source(folder, path.stem) == folder / path.name and _finds(folder, path.stem):
        return importlib.import_module(path.stem)
    spec = importlib.util.spec_from_file_location(f"rollout_{role}_{path.stem}", path)
    assert spec and spec.loader
    module = _register(spec)
    spec.loader.exec_module(module)
    return module


def _import_from(folder: Path, name: str) -> ModuleType:
    _warn_about_hidden_imports(folder, _source(folder, name))
    if _finds(folder, name.partition(".")[0]):
        return importlib.import_module(name)
    # Inside a package that stands for the folder, which leaves the installed one to those who import it.
    package = f"rollout_folder_{hashlib.sha256(bytes(folder)).hexdigest()[:8]}"
    if package not in sys.modules:
        spec = ModuleSpec(package, None, is_package=True)
        spec.submodule_search_locations = [str(folder)]
        _register(spec)
    return importlib.import_module(f"{package}.{name}")


def _add_to_path(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
    importlib.invalidate_caches()


def _register(spec: ModuleSpec) -> ModuleType:
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    # A worker process could not import it by that name.
    cloudpickle.register_pickle_by_value(module)
    return module


def _source(folder: Path, name: str) -> Path | None:
    """The file in `folder` of the module `name`, if there is one."""
    path = folder.joinpath(*name.split("."))
    return next((file for file in (path / "__init__.py", Path(f"{path}.py")) if file.is_file()), None)


def _finds(folder: Path, top_name: str) -> bool:
    """Whether importing `top_name` gives the module or the package in `folder`."""
    try:
        spec = importlib.util.find_spec(top_name)
    # A module that is loaded and has no spec, as __main__ may be.
    except ValueError:
        return False
    if spec and spec.submodule_search_locations:
        return Path(next(iter(spec.submodule_search_locations))).resolve() == (folder / top_name).resolve()
    return bool(spec and spec.origin and Path(spec.origin).resolve() == (folder / f"{top_name}.py").resolve())


def _warn_about_hidden_imports(folder: Path, file: Path | None) -> None:
    """Names the user's other files that `file` seems to import, but that an installed package hides."""
    names = set()
    for node in ast.walk(ast.parse(file.read_bytes(), file)) if file else ():
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            names.add(node.module)
    for name in sorted(names):
        source = _source(folder, name)
        if source and file and not source.samefile(file) and not _finds(folder, name.partition(".")[0]):
            log.warning("%s imports the installed %s, not %s. To use that file, rename it", file, name, source)
