"""A server's signature: the dtype and rank of each input, taken from the server's example.

The server publishes it as JSON in its description. Clients use it to convert their arrays, and to
tell one row from a batch.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from . import message

# For each input's name, the dtype (None if NumPy lacks it) and the rank of one row.
Signature = dict[str, tuple[np.dtype[Any] | None, int | None]]


def read(description: str) -> Signature | None:
    """Read a server's description.

    The result is None for a Python server with no example, which takes only batches. It is empty
    for a server with no description, such as the dense engine.
    """
    if not description:
        return {}
    inputs = json.loads(description)["inputs"]
    return inputs and {
        name: (dtype and np.dtype(dtype), rank) for name, (dtype, rank) in inputs.items()
    }


def write(example: Mapping[str, Any] | None, **more: Any) -> str:
    """Make a server's description. The keys of `more` are added to its JSON."""
    inputs = example and {
        name: (row.dtype.str if isinstance(row, np.ndarray) else None, len(row.shape))
        for name, row in example.items()
    }
    return json.dumps({"inputs": inputs, **more})


def conform(arrays: dict[str, Any], signature: Signature) -> tuple[dict[str, Any], bool]:
    """Give the arrays in the example's order and dtypes, and whether they are one row."""
    if arrays.keys() != signature.keys():
        given, wanted = (
            message.rebuild(tuple(x), ("array",) * len(x)) for x in (arrays, signature)
        )
        raise TypeError(f"the server takes {wanted}, not {given}".replace("'array'", "array"))
    conformed, extra_axes = {}, set()
    for name, (dtype, rank) in signature.items():
        array = arrays[name]
        extra_axes.add(len(array.shape) - (rank or 0))
        if dtype is not None and isinstance(array, np.ndarray) and array.dtype != dtype:
            array = _convert(name, array, dtype)
        conformed[name] = array
    if extra_axes not in ({0}, {1}):
        shapes = ", ".join(str(array.shape) for array in conformed.values())
        ranks = ", ".join(str(rank) for _, rank in signature.values())
        raise ValueError(
            f"got the shape {shapes}; give a row with {ranks} axes, or a batch of them"
        )
    return conformed, extra_axes == {0}


def _convert(name: str, array: Any, dtype: np.dtype[Any]) -> Any:
    if array.dtype.kind in "biuf":
        with np.errstate(invalid="ignore"):
            converted = array.astype(dtype)
        if dtype.kind in "fc" or np.array_equal(converted, array):
            return converted
    subject = message.describe_array(name)
    raise TypeError(f"{subject} has {array.dtype} values that do not fit the server's {dtype}")
