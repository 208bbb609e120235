"""Keeps a long-lived worker from running other code than a task's submitter would import.

A module is stale if its file has changed since it was imported, or if the submitter's sys.path
finds another file under its name. Python cannot unload a module, so the cure is a new process.
"""

from __future__ import annotations

import builtins
import importlib
import os
import sys
import sysconfig
import threading
from collections.abc import Callable
from importlib.machinery import PathFinder, SourceFileLoader
from typing import Any

_INSTALLED = tuple(sysconfig.get_path(kind) + os.sep for kind in ("stdlib", "purelib", "platlib"))


class Stale(BaseException):
    """The task must start again in a new process."""


class _Task(threading.local):
    path: list[str] | None = None
    checked: set[str]
    after_import: Callable[[], None]
    depth = 0


_task = _Task()
_stamps: dict[str, object] = {}  # by file
_origins: dict[str, object] = {}  # where each top-level module of the user's was found


def _stamp(file: str) -> object:
    try:
        if file.startswith(_INSTALLED) or not file.endswith(".py"):
            status = os.stat(file)
            return status.st_mtime_ns, status.st_size
        with open(file, "rb") as source:
            return source.read()
    except OSError:
        return None


class _SourceLoader(SourceFileLoader):
    """Ignores cached bytecode, which misses an edit made within the same second."""

    def get_code(self, fullname: str) -> Any:
        _stamps[self.path] = source = self.get_data(self.path)
        return self.source_to_code(source, self.path)


def _search(name: str, path: Any) -> Any:
    own = path if path is not None or _task.path is None else _task.path + sys.path
    for finder in sys.meta_path:
        find = finder is not _Finder and getattr(finder, "find_spec", None)
        if find and (spec := find(name, own if finder is PathFinder else path)):
            return spec
    return None


def _origin(spec: Any) -> object:
    return spec.origin or next(iter(spec.submodule_search_locations or ()), None)


class _Finder:
    @staticmethod
    def find_spec(name: str, path: Any, target: object = None) -> Any:
        if (spec := _search(name, path)) is None:
            return None
        is_users = os.path.isabs(origin := str(_origin(spec))) and not origin.startswith(_INSTALLED)
        if is_users and path is None:
            _origins[name] = origin
        if is_users and type(spec.loader) is SourceFileLoader:
            spec.loader = _SourceLoader(name, spec.origin)
        elif spec.has_location and (is_users or path is None):
            _stamps[spec.origin] = _stamp(spec.origin)
        return spec


def _check_origin(name: str) -> None:
    if name in _origins and name not in _task.checked and name in sys.modules:
        _task.checked.add(name)
        if (spec := _search(name, None)) and _origin(spec) != _origins[name]:
            raise Stale(name)


def _checking(real_import: Callable[..., Any]) -> Callable[..., Any]:
    def checked_import(name: str, *args: Any, **kwargs: Any) -> Any:
        if _task.path is None:
            return real_import(name, *args, **kwargs)
        _task.depth += 1
        try:
            module = real_import(name, *args, **kwargs)
            _check_origin(name.partition(".")[0])  # another task may have imported its own since
        finally:
            _task.depth -= 1
        if not _task.depth:
            _task.after_import()
        return module

    return checked_import


def install() -> None:
    sys.meta_path.insert(0, _Finder)
    builtins.__import__ = _checking(builtins.__import__)
    importlib.import_module = _checking(importlib.import_module)


def begin(path: list[str], after_import: Callable[[], None]) -> None:
    """Make this thread import from `path`. Raises Stale if the process cannot run such a task."""
    _task.path, _task.checked, _task.after_import, _task.depth = path, set(), after_import, 0
    importlib.invalidate_caches()
    for file, stamp in _stamps.copy().items():
        if _stamp(file) != stamp:
            raise Stale(file)
    for name in _origins.copy():
        _check_origin(name)


def end() -> None:
    _task.path = None
