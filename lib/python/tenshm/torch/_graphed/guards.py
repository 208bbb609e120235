"""The Python state that a step depends on, which a graph would freeze.

A step is watched once, to learn which names its code mentions. Everything that can be reached from
it through those names is then recorded, in a form that is quick to check before each replay.
"""

from __future__ import annotations

import argparse
import collections
import contextlib
import dis
import functools
import operator
import os
import pickle
import random
import sys
import sysconfig
import types
from collections.abc import Callable, Collection, Container, Iterator
from typing import Any

import numpy as np
import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from ... import _compat as python_compat
from ... import _core
from .. import _compat

PLAIN = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device, np.generic)
_LIBRARY_FOLDERS = (
    *(sysconfig.get_path(kind) + os.sep for kind in ("stdlib", "purelib", "platlib")),
    *(os.path.dirname(str(module.__file__)) + os.sep for module in (torch, np)),
    os.path.dirname(os.path.dirname(os.path.dirname(__file__))) + os.sep,
    "<frozen ",
)
_RECORDS = (types.SimpleNamespace, argparse.Namespace)
_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator, torch.Generator)
_MAX_ARRAY_BYTES = 1 << 16


def _names_in(code: types.CodeType) -> set[str]:
    return {*code.co_names, *(text for text in code.co_consts if isinstance(text, str))}


@functools.lru_cache(maxsize=4096)
def _globals_in(code: types.CodeType) -> frozenset[str]:
    """Give the globals that code uses. co_names would list `step` for optimizer.step() too."""
    uses = (x for x in dis.get_instructions(code) if x.opname.endswith(("_GLOBAL", "_NAME")))
    return frozenset(use.argval for use in uses)


def _is_library(file: str | None) -> bool:
    return file is None or file.startswith(_LIBRARY_FOLDERS)


def _is_user_class(kind: type) -> bool:
    module = kind.__module__
    return module == "__main__" or not _is_library(
        getattr(sys.modules.get(module), "__file__", None)
    )


def _prints_or_reads_clock(function: Any) -> bool:
    return function is print or getattr(function, "__module__", "") == "time"


class Reads:
    """What a step's code mentions, and what it calls that a graph cannot repeat."""

    def __init__(self) -> None:
        self.codes: dict[types.CodeType, dict[str, Any]] = {}  # with their globals
        self.schedulers: list[LRScheduler] = []
        self.unrepeatable = ""

    def _notice(self, frame: types.FrameType, event: str, callee: Any) -> None:
        code = frame.f_code
        if event == "call":
            self.codes[code] = frame.f_globals
            if code.co_name == "step" and isinstance(
                own := frame.f_locals.get("self"), LRScheduler
            ):
                self.schedulers.append(own)
        elif (
            event == "c_call"
            and not _is_library(code.co_filename)
            and _prints_or_reads_clock(callee)
        ):
            self.unrepeatable = f"{callee.__name__}() at line {frame.f_lineno}"

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        previous: Any = sys.getprofile()
        sys.setprofile(self._notice)
        try:
            yield
        finally:
            if hasattr(previous, "enable"):  # cProfile's profiler can only be put back in this way.
                previous.enable()
            else:
                sys.setprofile(previous)

    @functools.cached_property
    def names(self) -> set[str]:
        return set().union(*map(_names_in, self.codes))

    @functools.cached_property
    def user_codes(self) -> list[types.CodeType]:
        return [code for code in self.codes if not _is_library(code.co_filename)]

    def user_mentions(self, *names: str) -> bool:
        return any(not _names_in(code).isdisjoint(names) for code in self.user_codes)


def is_same(a: Any, b: Any) -> bool:
    if a is b:
        return True
    if type(a) is not type(b):
        return False
    if type(a) is tuple:
        return len(a) == len(b) and all(map(is_same, a, b))
    return isinstance(a, PLAIN) and bool(a == b)


def _call_on(subject: Any, function: Callable[[Any], Any]) -> Any:
    return function(subject)


def _length(subject: Any, _: None) -> int:
    return len(subject)


# The ways to read a value, in the order of `enum reading` in the extension's guards.c.
_READINGS: tuple[Callable[[Any, Any], Any], ...] = _length, dict.get, getattr, _call_on
_LENGTH, _ENTRY, _ATTRIBUTE, _CALL = range(len(_READINGS))
_UNREADABLE = object()


def _read(reading: int, subject: Any, key: Any) -> Any:
    try:
        return _READINGS[reading](subject, key)
    except (AttributeError, IndexError, ValueError):  # deleted, removed, or an empty cell
        return _UNREADABLE


def _generator_state(generator: Any) -> bytes:
    if isinstance(generator, torch.Generator):
        return bytes(generator.get_state().numpy())
    return pickle.dumps(generator)


class Guard:
    """A record of the state that can be reached from some roots."""

    def __init__(self, reads: Reads, roots: dict[str, Any], in_graph: Container[Optimizer]) -> None:
        """Also record the settings and the state of the optimizers that are `in_graph`."""
        self._reads, self._in_graph = reads, in_graph
        self._paths: list[str] = []
        self._checks: list[tuple[int, Any, Any, Any]] = []
        self._random: list[tuple[str, Any]] = []
        self._followed: set[tuple[int, str, tuple[str, ...]]] = set()
        self._seen: dict[int, Any] = {}
        self.leaves: list[torch.Tensor] = []  # the tensors that get gradients
        self.uses_gpu = False
        self.iterator = ""

        self._pending = collections.deque(roots.items())
        for code in reads.user_codes:
            space = reads.codes[code]
            self._add_globals(space, code.co_names, "", _globals_in(code))
        for code, space in reads.codes.items():
            self._add_library_generators(code, space)
        while self._pending:
            self._visit(*self._pending.popleft())
        self._frozen = tuple(self._checks)
        self._checklist = _core.checklist(self._frozen)

    def changed(self) -> str:
        """Give the path of the first value that has changed, or "" if none has."""
        index = -1
        while (index := _core.first_mismatch(self._checklist, index + 1)) >= 0:
            reading, subject, key, value = self._frozen[index]
            if not is_same(_read(reading, subject, key), value):
                return self._paths[index]
        return ""

    def generator_states(self) -> dict[str, bytes]:
        """Give the states of the CPU's generators.

        changed() leaves these out, because other code may draw from them between steps.
        """
        states = {path: _generator_state(generator) for path, generator in self._random}
        return states | {"torch's CPU generator": bytes(torch.get_rng_state().numpy())}

    def _check(self, path: str, reading: int, subject: Any, key: Any = None) -> Any:
        value = _read(reading, subject, key)
        self._paths.append(path)
        self._checks.append((reading, subject, key, value))
        return value

    def _follow(self, path: str, reading: int, subject: Any, key: Any) -> None:
        self._pending.append((path, self._check(path, reading, subject, key)))

    def _add_library_generators(self, code: types.CodeType, space: dict[str, Any]) -> None:
        """An installed package's globals are not followed, but its draws must be seen."""
        if _is_library(code.co_filename) and "random" in code.co_names:
            used = [space.get(name) for name in _globals_in(code)]
            if any(value is random for value in used):
                self._pending.append(("random", python_compat.python_generator))
            if any(value is np or value is np.random for value in used):
                self._pending.append(("np.random", python_compat.numpy_generator))

    def _add_globals(
        self,
        space: dict[str, Any],
        names: tuple[str, ...],
        prefix: str,
        only: Collection[str] | None = None,
    ) -> None:
        """Follow the globals in `space` that one piece of code mentions.

        Inside a module, only that code's `names` are followed, which reaches np.random.beta but not
        all of NumPy. The globals of an installed module are taken never to change.
        """
        is_fixed = bool(prefix) and _is_library(space.get("__file__"))
        for name in names if only is None else only:
            if name not in space or (id(space), name, names) in self._followed:
                continue
            self._followed.add((id(space), name, names))
            if not is_fixed:
                self._check(prefix + name, _ENTRY, space, name)
            if isinstance(space[name], types.ModuleType):
                self._add_globals(vars(space[name]), names, f"{prefix}{name}.")
            elif isinstance(owner := getattr(space[name], "__self__", None), _GENERATORS):
                self._pending.append((prefix[:-1] or name, owner))
            elif not is_fixed:
                self._pending.append((prefix + name, space[name]))

    def _visit(self, path: str, value: Any) -> None:
        if isinstance(value, PLAIN) or id(value) in self._seen:
            return
        self._seen[id(value)] = value
        if isinstance(value, torch.Tensor):
            self._visit_tensor(path, value)
        elif isinstance(value, Optimizer):
            self._visit_optimizer(path, value)
        elif isinstance(value, LRScheduler):
            for name in filter(self._reads.user_mentions, vars(value).keys() - {"step"}):
                self._follow(f"{path}.{name}", _ENTRY, vars(value), name)
        elif type(value).__module__.startswith("tenshm."):
            # tenshm's own bookkeeping is not state. Of a nested graphed step, follow the function.
            self._pending.append((path, getattr(value, "step", None)))
        elif isinstance(value, _GENERATORS):
            if not isinstance(value, random.SystemRandom):
                self._random.append((path, value))
        elif isinstance(value, types.ModuleType):
            for code in self._reads.user_codes:
                self._add_globals(vars(value), code.co_names, path + ".")
        elif isinstance(value, Iterator) and self._reads.user_mentions("next"):
            self.iterator = path
        else:
            self._visit_container(path, value)
            self._visit_callable(path, value)
            self._visit_attributes(path, value)

    def _visit_tensor(self, path: str, tensor: torch.Tensor) -> None:
        self.uses_gpu |= tensor.is_cuda
        if tensor.layout == torch.strided:
            self._check(path, _CALL, tensor, torch.Tensor.data_ptr)
        if not tensor.is_cuda and not tensor.is_inference():
            self._check(path, _ATTRIBUTE, tensor, _compat.version_attribute)
        if tensor.is_leaf and (tensor.requires_grad or isinstance(tensor, torch.nn.Parameter)):
            self._check(path + ".requires_grad", _ATTRIBUTE, tensor, "requires_grad")
            self.leaves.append(tensor)

    def _visit_optimizer(self, path: str, optimizer: Optimizer) -> None:
        groups = self._check(path + ".param_groups", _ENTRY, vars(optimizer), "param_groups")
        self._check(path + ".param_groups", _LENGTH, groups)
        in_graph = optimizer in self._in_graph
        for index, group in enumerate(groups):
            keys = {"params", *(group.keys() - {"lr"} if in_graph else ())}
            keys |= {key for key in group if self._reads.user_mentions(key)}
            for key in keys | ({"lr"} if self._reads.user_mentions("get_last_lr") else set()):
                self._follow(f"{path}.param_groups[{index}][{key!r}]", _ENTRY, group, key)
        if in_graph:
            self._follow(path + ".state", _ENTRY, vars(optimizer), "state")

    def _visit_container(self, path: str, value: Any) -> None:
        if isinstance(value, dict):
            self._check(path, _LENGTH, value)
            for key in list(value):
                label = repr(key) if isinstance(key, PLAIN) else "..."
                self._follow(f"{path}[{label}]", _ENTRY, value, key)
        elif isinstance(value, list | collections.deque):
            self._check(path, _LENGTH, value)
            for index in range(len(value)):
                self._follow(f"{path}[{index}]", _CALL, value, operator.itemgetter(index))
        elif isinstance(value, tuple):
            self._pending.extend((f"{path}[{index}]", item) for index, item in enumerate(value))
        elif isinstance(value, set):
            self._check(path, _CALL, value, tuple)
        elif isinstance(value, np.ndarray) and value.nbytes <= _MAX_ARRAY_BYTES:
            self._check(path, _CALL, value, np.ndarray.tobytes)

    def _visit_callable(self, path: str, value: Any) -> None:
        if isinstance(value, types.FunctionType):
            for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
                self._follow(name, _ATTRIBUTE, cell, "cell_contents")
            self._pending.append((path, (value.__defaults__, value.__kwdefaults__)))
        elif isinstance(value, functools.partial):
            self._pending.append((path, (value.func, value.args, value.keywords)))
        elif isinstance(value, types.MethodType):
            self._pending.extend((("self", value.__self__), (path, value.__func__)))
        elif not isinstance(owner := _bound_to(value), types.ModuleType):
            self._pending.append((path, owner))

    def _visit_attributes(self, path: str, value: Any) -> None:
        kind = value if isinstance(value, type) else type(value)
        standard = kind.__module__.partition(".")[0] in sys.stdlib_module_names
        if standard and not isinstance(value, _RECORDS):
            return
        names = self._reads.names
        if not isinstance(value, type) and isinstance(
            space := getattr(value, "__dict__", None), dict
        ):
            self._check(path, _LENGTH, space)
            for name in names.intersection(space):
                self._follow(f"{path}.{name}", _ENTRY, space, name)
        for base in filter(_is_user_class, kind.__mro__):
            for name in names.intersection(vars(base)):
                member = vars(base)[name]
                if isinstance(member, types.MemberDescriptorType) and value is not kind:
                    self._follow(f"{path}.{name}", _ATTRIBUTE, value, name)
                elif not hasattr(member, "__get__"):
                    self._follow(f"{kind.__name__}.{name}", _ATTRIBUTE, base, name)
                elif isinstance(member, types.FunctionType):
                    self._pending.append((name, member))


def _bound_to(value: Any) -> Any:
    """Give the object of a method that is written in C, such as a list's append."""
    is_builtin = isinstance(value, types.BuiltinMethodType)
    return value.__self__ if is_builtin else None
