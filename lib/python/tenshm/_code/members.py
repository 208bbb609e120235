"""Keeps the keys and attributes that a receiver has assigned in a global that is sent again.

An initializer may set state["db"], and the sender then state["epoch"]. The receiver must have both.
But an object that the sender has put in the place of another starts afresh.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Mapping
from types import FunctionType
from typing import Any

from . import names
from .names import CONSTANT

_MAX_MEMBERS = 1024  # looking at more would copy the pages that forked receivers share
_MAX_HOLDERS = 256  # in one global
_NAMESPACES = ("types", "SimpleNamespace"), ("argparse", "Namespace")
_MISSING = object()

Path = tuple[Any, ...]  # the keys and attributes that lead from a global to a holder of members
# What tells the sender's holders apart. It is the id of one that a receiver may have inherited.
Identities = dict[Path, int]
# For each holder, what a receiver has assigned, and whether the holder came with members.
Assignments = dict[tuple[Path, int | None], tuple[dict[Any, Any], bool]]

_new_identities = itertools.count(-1, -1)


def _is_users(kind: type) -> bool:
    modules = {str(base.__module__) for base in kind.__mro__} - {"builtins", "abc", "typing"}
    return bool(modules) and all(
        x == "__main__" or names.is_users_file(names.globals_of(x).get("__file__")) for x in modules
    )


def _members_of(value: Any) -> Mapping[Any, Any] | None:
    """Other packages' objects are left whole, since their attributes may depend on each other."""
    kind = type(value)
    if issubclass(kind, dict):
        return value if kind.__module__ in ("builtins", "collections") else None
    if issubclass(kind, type):
        if "<locals>" in value.__qualname__:  # each pickle that has it sets its members again
            return None
        return {x: y for x, y in vars(value).copy().items() if not x[:1] == x[-1:] == "_"}
    is_namespace = (kind.__module__, kind.__name__) in _NAMESPACES
    if kind.__dictoffset__ and (kind is FunctionType or is_namespace or _is_users(kind)):
        with contextlib.suppress(Exception):  # a proxy may have a __dict__ of its own making
            if type(members := object.__getattribute__(value, "__dict__")) is dict:
                return members
    return None


def _holders(root: Any) -> Iterator[tuple[Path, Any, Mapping[Any, Any]]]:
    pending: list[tuple[Path, Any]] = [((), root)]
    met: set[int] = set()
    for path, value in pending:
        is_code = issubclass(type(value), names.CODE)
        if id(value) in met or (is_code and (path or value.__module__ != "__main__")):
            continue
        if (members := _members_of(value)) is None:
            continue
        met.add(id(value))
        yield path, value, members
        if len(met) == _MAX_HOLDERS:
            return
        if len(members) <= _MAX_MEMBERS:
            pending += [
                ((*path, key), member)
                for key, member in list(members.items())
                if type(key) in CONSTANT and type(member) not in CONSTANT
            ]


class SentHolders:
    """Those of one version of a global, in the sender."""

    def __init__(self, value: Any, before: SentHolders | None) -> None:
        self._holders = {path: holder for path, holder, _ in _holders(value)}
        self.identities: Identities = {}
        for path, holder in self._holders.items():
            if before is None:
                self.identities[path] = id(holder)
            elif before._holders.get(path) is holder:
                self.identities[path] = before.identities[path]
            else:
                self.identities[path] = next(_new_identities)


class BoundHolders:
    """Those of one version of a global as a receiver got it. If inherited, it has no identities."""

    def __init__(self, value: Any, identities: Identities | None) -> None:
        self._holders = {
            (path, id(holder) if identities is None else identities.get(path)): (
                holder,
                dict(members) if len(members) <= _MAX_MEMBERS else None,
            )
            for path, holder, members in _holders(value)
        }

    def assignments(self) -> Assignments:
        found = {}
        for key, (holder, old) in self._holders.items():
            if old is not None:
                members = list((_members_of(holder) or {}).items())
                found[key] = {x: y for x, y in members if old.get(x, _MISSING) is not y}, bool(old)
        return found

    def assign(self, assignments: Assignments) -> None:
        for key in assignments.keys() & self._holders.keys():
            (assigned, had_members), holder = assignments[key], self._holders[key][0]
            members: Any = _members_of(holder)
            if issubclass(type(holder), type):
                for name, member in assigned.items():
                    type.__setattr__(holder, name, member)
            elif members or not had_members:  # else the sender has cleared it
                for name, member in assigned.items():
                    members[name] = member
