"""Starts the fresh interpreter from which a pool's workers are forked."""

from __future__ import annotations

import os
import sys

from .. import _compat, _core

_THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")
# It binds no name, since its __main__ becomes the workers'.
_PROGRAM = (
    "__import__('sys').path[:] = __import__('sys').argv[2:]; "
    "__import__('tenshm._pool.{0}')._pool.{0}.main(__import__('sys').argv[1])"
)


def worker_environment() -> dict[str, str]:
    chosen = any(name in os.environ for name in _THREAD_VARIABLES)
    return {**os.environ, **dict.fromkeys(() if chosen else _THREAD_VARIABLES, "1")}


def launch(count: int, module: str, argument: str, environment: dict[str, str]) -> _core.Workers:
    """Run main(argument) of a module of this package, with this interpreter's options and path."""
    options = _compat.interpreter_flags()
    command = sys.executable, *options, "-c", _PROGRAM.format(module), argument, *map(str, sys.path)
    variables = (f"{name}={value}" for name, value in environment.items())
    return _core.Workers.start(
        count, tuple(map(os.fsencode, command)), tuple(map(os.fsencode, variables))
    )
