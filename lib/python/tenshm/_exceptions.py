"""Carries an exception to another process, with its type, attributes, notes, causes and traceback.

describe() gives plain data that any channel can carry, and rebuild() turns that into an exception.
Neither fails: a part that cannot be pickled here, or loaded there, is left out by itself.

Pickle alone will not do. It drops the cause and the traceback, and it calls the class with the
exception's `args`, which fails or garbles the message if __init__() takes something else.
"""

from __future__ import annotations

import builtins
import contextlib
import importlib
import itertools
import pickle
import traceback
from collections.abc import Callable
from types import FunctionType, MemberDescriptorType
from typing import Any

Convert = Callable[[Any], Any]
# The name of its builtin base, its last lines as Python prints them, and then in packed form: the
# whole exception if its class pickles itself, its class, each argument, and each attribute.
_Link = tuple[str, str, Any, Any, list[tuple[Any, str]], dict[str, Any]]
Description = tuple[str, list[_Link]]  # the traceback, and the exception followed by its causes

_MAX_CAUSES = 16
_MAX_REPR = 1000


class RemoteError(RuntimeError):
    """An exception in another process that could not be rebuilt in this one."""


def _attempt(function: Callable[..., Any], *args: Any) -> Any:
    try:
        return function(*args)
    except Exception:
        return None


def _definer(kind: type, name: str) -> type:
    return next(base for base in kind.__mro__ if name in vars(base))


def _attributes(error: BaseException) -> dict[str, Any]:
    """Those in its __dict__, which has its notes, and those in slots, such as `errno`."""
    slots = {
        name: getattr(error, name, None)
        for base in type(error).__mro__
        for name, member in vars(base).items()
        # AttributeError.obj is the object that lacked an attribute, which may be a whole model.
        if isinstance(member, MemberDescriptorType) and (base, name) != (AttributeError, "obj")
    }
    return {name: value for name, value in slots.items() if value is not None} | vars(error)


def _describe_link(error: BaseException, pack: Convert) -> _Link:
    kind = type(error)
    base = next(base for base in kind.__mro__ if base.__module__ == "builtins")
    hooks = "__reduce__", "__reduce_ex__", "__setstate__"
    pickles_itself = any(_definer(kind, hook).__module__ != "builtins" for hook in hooks)
    return (
        base.__name__,
        "".join(traceback.format_exception_only(error)).strip(),
        _attempt(pack, error) if pickles_itself else None,
        _attempt(pack, kind),
        [(_attempt(pack, x), (_attempt(repr, x) or "?")[:_MAX_REPR]) for x in error.args],
        {name: _attempt(pack, value) for name, value in _attributes(error).items()},
    )


def describe(error: BaseException, pack: Convert = pickle.dumps) -> Description:
    """Give plain data for rebuild(). `pack` turns one object into plain data other than None."""
    chain = [error]
    while (cause := chain[-1].__cause__) is not None and len(chain) <= _MAX_CAUSES:
        chain.append(cause)
    text = "".join(traceback.format_exception(error))
    return text, [_describe_link(link, pack) for link in chain]


def _construct(kind: Any, args: list[Any]) -> BaseException:
    """Make an exception without running the __new__() or __init__() of any class in Python."""
    new, init = (
        next(x for base in kind.__mro__ if not isinstance(x := getattr(base, name), FunctionType))
        for name in ("__new__", "__init__")
    )
    error: BaseException = new(kind, *args)
    _attempt(init, error, *args)
    object.__setattr__(error, "args", tuple(args))  # the class may be a frozen dataclass
    return error


def _rebuild_link(link: _Link, unpack: Convert) -> BaseException:
    base_name, summary, whole, packed_kind, packed_args, attributes = link

    def load(packed: Any, otherwise: Any = None) -> Any:
        with contextlib.suppress(Exception):
            if packed is not None:
                return unpack(packed)
        return otherwise

    error, kind, args = load(whole), load(packed_kind), [load(*arg) for arg in packed_args]
    if not isinstance(error, BaseException):
        error = _attempt(_construct, kind, args) if kind else None
    if error is None:
        base = getattr(builtins, base_name, Exception)
        error = None if base in (Exception, BaseException) else _attempt(base, summary)
    if error is None:
        error = RemoteError(summary)
    for name, packed in attributes.items():
        value = load(packed, missing := object())
        if value is not missing and not (whole and name in vars(error)):
            _attempt(object.__setattr__, error, name, value)
    rebuilt: BaseException = error
    return rebuilt


def rebuild(
    description: Description, unpack: Convert = pickle.loads, *, traceback_first: bool = False
) -> BaseException:
    """Give the exception that describe() was given, or its nearest builtin class if that is all.

    The other process's traceback is the last of its causes. With `traceback_first` it is the first,
    which is where users of multiprocessing look for it.
    """
    text, links = description
    chain = [_rebuild_link(link, unpack) for link in links]
    remote = importlib.import_module("multiprocessing.pool").RemoteTraceback(f'\n"""\n{text}"""')
    chain.insert(1 if traceback_first else len(chain), remote)
    for effect, cause in itertools.pairwise(chain):
        object.__setattr__(effect, "__cause__", cause)
    return chain[0]
