"""Noticing that a dataset has drawn random numbers."""

from __future__ import annotations

import gc
import pickle
import random
import sys
import types
from typing import Any

import numpy as np

from .arrays import is_instance

# Longer containers hold a dataset's samples, and not its transforms.
_MAX_ITEMS, _MAX_OBJECTS = 256, 20_000


def _neighbours(value: Any) -> list[Any]:
    if isinstance(value, types.FunctionType):
        scope = value.__globals__
        named = [scope[name] for name in value.__code__.co_names if name in scope]
        return [value.__closure__, value.__defaults__, *named]
    if isinstance(value, type | types.ModuleType):
        return []
    if isinstance(value, list | tuple | dict | set) and len(value) > _MAX_ITEMS:
        return []
    return [*gc.get_referents(value), getattr(type(value), "__getitem__", None)]


def generators_of(dataset: Any) -> list[Any]:
    """Give the generators that a dataset or its transforms hold, or name as globals."""
    kinds = random.Random, np.random.Generator, np.random.RandomState
    found, queue, seen = [], [dataset], {id(dataset)}
    for value in queue:
        if isinstance(value, kinds) or is_instance(value, "torch", "Generator"):
            found.append(value)
        elif len(queue) < _MAX_OBJECTS:
            new = {id(x): x for x in _neighbours(value) if id(x) not in seen}
            seen.update(new)
            queue.extend(new.values())
    return found


def _state_of(generator: Any) -> Any:
    if isinstance(generator, random.SystemRandom):
        return generator.random()  # It has no state, so it always counts as drawn from.
    return (
        generator.get_state().numpy() if is_instance(generator, "torch", "Generator") else generator
    )


def state(generators: list[Any]) -> bytes:
    """Give what changes with any draw from these generators, or from the global ones."""
    torch = sys.modules.get("torch")
    states = list(map(_state_of, [*generators, torch.default_generator] if torch else generators))
    return pickle.dumps((random.getstate(), np.random.get_state(), states))
