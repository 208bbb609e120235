"""Flattening the arguments and the result of a graphed step.

A container is a tuple, a list, a dict, or anything that is registered with PyTorch's pytree, such
as a named tuple or the output of a Hugging Face model.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import torch

from ..._data import tree
from .. import _compat

_COMMON_LEAVES = {torch.Tensor, torch.nn.Parameter, type(None), bool, int, float, str}


def _split(value: Any) -> tree.Container | None:
    kind = type(value)
    if kind in _COMMON_LEAVES:
        return None
    if kind is tuple or kind is list:
        return kind, range(len(value)), value
    if kind is dict:
        return kind, tuple(value), value.values()
    # Only PyTorch knows which other types are containers. Its description of one is the kind.
    children, spec = _compat.tree_flatten(value)
    is_leaf = len(children) == 1 and children[0] is value
    return None if is_leaf else (spec, range(len(children)), children)


def _build(kind: Any, keys: Sequence[Any], children: list[Any]) -> Any:
    if kind is tuple or kind is list:
        return kind(children)
    if kind is dict:
        return dict(zip(keys, children, strict=False))
    return _compat.tree_unflatten(children, kind)


def flatten(value: Any) -> tuple[list[Any], tree.Structure]:
    return tree.flatten(value, _split)


def unflatten(leaves: Iterable[Any], structure: tree.Structure) -> Any:
    return tree.unflatten(iter(leaves), structure, _build)


def detached(result: Any) -> Any:
    """Detach each tensor in a step's result.

    An autograd history that outlived the step would tie its parameters to the wrong stream.
    """
    leaves, structure = flatten(result)
    return unflatten([x.detach() if isinstance(x, torch.Tensor) else x for x in leaves], structure)
