"""From a map-style dataset, which gives one row at a time, to the contents of a dataset.

Rows are read in blocks, and each block is taken apart column by column, as a DataLoader collates a
batch. The first row decides the form that all must have.
"""

from __future__ import annotations

import itertools
import json
import operator
import sys
import time
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from .. import _core
from . import inputs, randomness
from .arrays import Entry, dotted_name, encode, extended_dtype_of, is_instance, layout
from .contents import Contents
from .exact import unmasked
from .progress import Progress
from .spool import Spool
from .stack import Stack

_BLOCK_BYTES = 4 << 20
_BLOCK_SECONDS = 0.1
_MAX_BLOCK_ROWS = 1024
# One row in this many is read twice, within these bounds.
_SAMPLE_SPACING, _MIN_SAMPLE, _MAX_SAMPLE = 100, 16, 512
_VALUES = int, float, complex, np.generic, str, bytes, list, tuple, type(None)
# The modes that Image.fromarray() gives back.
_IMAGE_MODES = ("1", "L", "LA", "RGB", "RGBA", "I", "I;16", "F")


def _differ(name: str) -> ValueError:
    return ValueError(f"the rows differ in the type, keys or length of {name!r}; give all one form")


class _Leaf(Protocol):
    """Collects one field of the rows. `form` is its word in row_form.py."""

    name: str
    form: str

    def extend(self, values: Sequence[Any]) -> int:
        """Take that field of a block of rows, and give roughly its size in bytes."""

    def parts(self) -> list[Any]:
        """Give buffers whose bytes, taken together, stand for all the values."""

    def add_to(self, contents: Contents) -> None: ...


class _Values:
    """Numbers, lists of numbers, and None."""

    def __init__(self, name: str, form: str) -> None:
        self.name, self.form = name, form
        self._values: list[Any] = []

    def extend(self, values: Sequence[Any]) -> int:
        # Arrays and tensors would come back as lists.
        if not all(issubclass(kind, _VALUES) for kind in set(map(type, values))):
            raise _differ(self.name)
        self._values += values
        return 0

    def parts(self) -> list[Any]:
        return [repr(self._values).encode()]

    def add_to(self, contents: Contents) -> None:
        inputs.add(contents, self.name, self._values)


class _Strings:
    form = "python"

    def __init__(self, name: str, kind: type) -> None:
        self.name, self._kind = name, kind
        self._spool = Spool()
        self._lengths: list[int] = []  # -1 stands for None.

    def extend(self, values: Sequence[Any]) -> int:
        present = [value for value in values if value is not None]
        if not all(issubclass(kind, self._kind) for kind in set(map(type, present))):
            raise _differ(self.name)
        present = encode(self.name, present) if self._kind is str else present
        lengths = map(len, present)
        self._lengths += [-1 if value is None else next(lengths) for value in values]
        self._spool.write(joined := b"".join(present))
        return len(joined)

    def parts(self) -> list[Any]:
        return [np.array(self._lengths), *self._spool.read()]

    def add_to(self, contents: Contents) -> None:
        lengths, name = np.array(self._lengths), self.name
        if (lengths < 0).any():
            name = contents.part(self.name, "filled")
            contents.entries.append(Entry(contents.part(self.name, "missing"), lengths < 0))
        ragged = _core.RAGGED_TEXT if self._kind is str else _core.RAGGED_BYTES
        entry = Entry(name, (self._spool.size,), "U8", None, ragged, len(lengths))
        contents.add_pieces(entry, self._spool.read(), [np.maximum(lengths, 0)])


class _Arrays:
    """Tensors, NumPy's arrays, or images."""

    def __init__(self, name: str, form: str, kind: type) -> None:
        self.name, self.form, self._kind = name, form, kind
        self._stack = Stack(name)

    def _extend_by_tensors(self, tensors: Sequence[Any]) -> int:
        torch = sys.modules["torch"]
        if tensors[0].layout is not torch.strided or tensors[0].is_quantized:
            raise TypeError(f"{self.name!r} is sparse or quantized; give dense tensors")
        block = torch.stack(tensors).detach().cpu().resolve_conj()
        if extended := extended_dtype_of(block):
            rows = block.view(torch.int16 if block.element_size() == 2 else torch.int8).numpy()
            self._stack.extend(rows, Entry("", (), extended))
            return int(rows.nbytes)
        return self._extend_by_block(block.numpy())

    def _extend_by_block(self, rows: Any) -> int:
        if not rows.dtype.isnative:
            rows = rows.astype(rows.dtype.newbyteorder("="))
        self._stack.extend(rows, layout(self.name, (), rows.dtype))
        return int(rows.nbytes)

    def _to_array(self, value: Any) -> Any:
        if self.form == "image" and value.mode not in _IMAGE_MODES:
            raise TypeError(f"{self.name!r} has images of the mode {value.mode}; convert() them")
        return unmasked(self.name, value)

    def extend(self, values: Sequence[Any]) -> int:
        if not all(issubclass(kind, self._kind) for kind in set(map(type, values))):
            raise _differ(self.name)
        if self.form != "tensor":
            values = list(map(self._to_array, values))
        size = 0
        for _, group in itertools.groupby(values, operator.attrgetter("shape", "dtype")):
            if self.form == "tensor":
                size += self._extend_by_tensors(list(group))
            else:
                size += self._extend_by_block(np.array(list(group)))
        return size

    def parts(self) -> list[Any]:
        return self._stack.parts()

    def add_to(self, contents: Contents) -> None:
        self._stack.add_to(contents)


def _is_list_of_numbers(value: Any) -> bool:
    return isinstance(value, list) and all(
        isinstance(item, int | float) or _is_list_of_numbers(item) for item in value
    )


def _make_leaf(name: str, value: Any) -> _Leaf | None:
    if is_instance(value, "torch", "Tensor"):
        if type(value) is not sys.modules["torch"].Tensor and vars(value):
            raise TypeError(f"{name!r} is a {type(value).__name__}; give a plain tensor")
        return _Arrays(name, "tensor", sys.modules["torch"].Tensor)
    if is_instance(value, "PIL.Image", "Image"):
        return _Arrays(name, "image", sys.modules["PIL.Image"].Image)
    if isinstance(value, np.ndarray):
        return _Arrays(name, "array", np.ndarray)
    if isinstance(value, str | bytes):
        return _Strings(name, str if isinstance(value, str) else bytes)
    if isinstance(value, np.generic):
        return _Values(name, "scalar")
    if isinstance(value, int | float | complex | None) or _is_list_of_numbers(value):
        return _Values(name, "python")
    if isinstance(value, tuple | list | Mapping):
        return None
    raise TypeError(
        f"{name!r} in the rows is a {type(value).__name__}; give tensors, arrays, images, numbers "
        f"or text, in tuples, lists or dicts"
    )


class _Node:
    """Collects a part of the rows that has the form of `example`."""

    def __init__(self, prefix: str, path: tuple[Any, ...], example: Any) -> None:
        self._name = prefix + dotted_name(path) if path else prefix[:-1] or dotted_name(path)
        self._leaf = _make_leaf(self._name, example)
        self._kind = type(example)
        self._children: dict[Any, _Node] = {}
        if self._leaf:
            return
        self._is_mapping = isinstance(example, Mapping)
        keys = example if self._is_mapping else getattr(example, "_fields", range(len(example)))
        for key, child in zip(keys, example.values() if self._is_mapping else example, strict=True):
            if not isinstance(key, str | int):
                raise TypeError(f"the rows have the key {key!r}; give strings or integers")
            self._children[key] = _Node(prefix, (*path, key), child)

    def extend(self, values: Sequence[Any]) -> int:
        if self._leaf:
            return self._leaf.extend(values)
        if set(map(type, values)) != {self._kind} or set(map(len, values)) != {len(self._children)}:
            raise _differ(self._name)
        try:
            keys = self._children if self._is_mapping else range(len(self._children))
            fields = [list(map(operator.itemgetter(key), values)) for key in keys]
        except KeyError:
            raise _differ(self._name) from None
        return sum(map(_Node.extend, self._children.values(), fields))

    def leaves(self) -> Iterator[_Leaf]:
        if self._leaf:
            yield self._leaf
        for child in self._children.values():
            yield from child.leaves()

    def form(self) -> Any:
        if self._leaf:
            return self._leaf.form
        if hasattr(self._kind, "_fields"):
            kind = f"{self._kind.__module__}:{self._kind.__name__}"
        else:
            kind = (
                "dict" if self._is_mapping else "list" if issubclass(self._kind, list) else "tuple"
            )
        return kind, list(self._children), [child.form() for child in self._children.values()]

    def checksums(self) -> dict[str, int]:
        sums = {}
        for leaf in self.leaves():
            sums[leaf.name] = 0
            for part in leaf.parts():
                sums[leaf.name] = zlib.crc32(part, sums[leaf.name])
        return sums


def _read(prefix: str, dataset: Any, indices: range, action: str) -> _Node:
    first = dataset[indices[0]]
    root = _Node(prefix, (), first)
    root.extend([first])
    done, count = 1, 4
    with Progress(action) as progress:
        while done < len(indices):
            started = time.monotonic()
            size = root.extend([dataset[index] for index in indices[done : done + count]])
            done = min(done + count, len(indices))
            if 2 * size <= _BLOCK_BYTES and time.monotonic() - started < _BLOCK_SECONDS:
                count = min(2 * count, _MAX_BLOCK_ROWS)
            progress.show(done, len(indices))
    return root


class _Copying:
    """Gives copies of the rows of a dataset that fills one buffer again for each row."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset

    def __getitem__(self, index: int) -> Any:
        return _copy(self._dataset[index])


def _copy(value: Any) -> Any:
    """copy.deepcopy() would copy all the storage that a tensor is a view of."""
    if isinstance(value, Mapping):
        return {key: _copy(item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        plain = list if isinstance(value, list) else tuple
        return getattr(value, "_make", plain)(map(_copy, value))
    if is_instance(value, "torch", "Tensor"):
        return value.detach().clone()
    return value.copy() if hasattr(value, "copy") else value


def _check_same(first: _Node, second: _Node) -> None:
    before, after = first.checksums(), second.checksums()
    if differing := [name for name in before | after if before.get(name) != after.get(name)]:
        raise ValueError(
            f"{differing[0]!r} in the dataset's rows differs between two reads, as with a random "
            f"transform, and storing the rows would freeze one draw; store the dataset without "
            f"that transform, and apply it to the rows that come back"
        )


def add(contents: Contents, prefix: str, dataset: Any) -> str:
    """Add every row, with `prefix` before the arrays' names, and give the note of their form."""
    if is_instance(dataset, "torch.utils.data", "IterableDataset") or not hasattr(
        dataset, "__len__"
    ):
        raise TypeError("the dataset has no rows by number; give a map-style one, with a len()")
    rows = range(len(dataset))
    if not rows:
        raise ValueError("the dataset has no rows, so their form is unknown; give some")
    sample_size = min(max(len(rows) // _SAMPLE_SPACING, _MIN_SAMPLE), _MAX_SAMPLE)
    sample = rows[:: max(1, len(rows) // sample_size)]
    generators = randomness.generators_of(dataset)
    state = randomness.state(generators)
    first = _read(prefix, dataset, sample, "checking rows").checksums()
    copied = _read(prefix, _Copying(dataset), sample, "checking rows")
    if copied.checksums() != first:
        dataset = _Copying(dataset)
        _check_same(copied, _read(prefix, dataset, sample, "checking rows"))
    root = _read(prefix, dataset, rows, "reading rows")
    # A transform that is seldom applied escapes a sample, but its draws show in the generators.
    if randomness.state(generators) != state:
        _check_same(root, _read(prefix, dataset, rows, "checking rows"))
    for leaf in root.leaves():
        leaf.add_to(contents)
    return json.dumps(root.form())
