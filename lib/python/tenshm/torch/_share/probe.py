"""Finding out, by running it, whether a model can be batched, and what its calls cost."""

from __future__ import annotations

import contextlib
import inspect
import pickle
import random
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from ..._data import tree
from ..._serving.nesting import Nesting
from .. import _compat, _cuda
from . import operand_checks

Tensors = dict[str, torch.Tensor]
Function = Callable[[Tensors], Tensors]

_ROWS = 3
_MASKED = 1e4  # A value at least this large is probably a masked logit.
_POSITIONAL = inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD


def _is_input(value: Any) -> bool:
    if isinstance(value, list):
        return all(isinstance(item, int | float) for item in tree.leaves_of(value))
    return isinstance(value, torch.Tensor | np.ndarray | np.generic | int | float)


class FlatModel:
    """Calls a module with flat tensors, as the example shows, and flattens its result."""

    outputs: Nesting | None = None
    check_placement: operand_checks.Placement | None = None  # None if the model needs no checks
    error_flag: torch.Tensor | None = None  # from the latest call, if it was checked and captured

    def __init__(self, module: torch.nn.Module, method: str, example: Any) -> None:
        self.module, self._method = module, method
        try:
            parameters = inspect.signature(getattr(module, method)).parameters
        except ValueError:  # A TorchScript method has no signature.
            parameters = inspect.signature(lambda: None).parameters
        args: tuple[Any, ...]
        takes_any = any(p.kind == p.VAR_KEYWORD for p in parameters.values())
        if isinstance(example, Mapping) and (takes_any or example.keys() <= parameters.keys()):
            args, kwargs = (), {key: x for key, x in example.items() if x is not None}
        else:
            args, kwargs = example if isinstance(example, tuple) else (example,), {}
        self.positions = [name for name, p in parameters.items() if p.kind in _POSITIONAL]
        self.positions += map(str, range(len(self.positions), len(args)))
        self._by_position = self.positions[: len(args)]
        given = {name: x for name, x in zip(self.positions, args, strict=False) if x is not None}
        self.inputs, self.example = Nesting.of(given | kwargs, _is_input)
        if not self.example:
            raise ValueError("the example has no array; give one row of each of the model's inputs")

    @contextlib.contextmanager
    def _checking_operands(self, device: torch.device) -> Iterator[None]:
        if not self.check_placement:
            yield
            return
        is_capturing = torch.cuda.is_current_stream_capturing()
        checks = operand_checks.OperandChecks(device, raises=not is_capturing)
        with self.check_placement(checks):
            yield
        self.error_flag = checks.error_flag

    def __call__(self, inputs: Tensors) -> Tensors:
        kwargs = self.inputs.rebuild(inputs)
        args = [kwargs.pop(name, None) for name in self._by_position]
        function = self.module if self._method == "forward" else getattr(self.module, self._method)
        first = next(iter(inputs.values()))
        with torch.no_grad(), self._checking_operands(first.device):
            result = function(*args, **kwargs)
        nesting, outputs = Nesting.of(result, torch.is_tensor)
        self.outputs = self.outputs or nesting
        if not nesting.matches(self.outputs) or not outputs:
            raise TypeError("a shared model must give tensors, nested in the same way at each call")
        for name, output in outputs.items():
            if output.shape[:1] != first.shape[:1]:
                raise ValueError(
                    f"for {len(first)} row(s) the model gave {name or 'an output'} the shape "
                    f"{list(output.shape)}; every output's first axis must be the rows"
                )
            outputs[name] = output.detach().to(first.device).resolve_conj().contiguous()
        return outputs


def repeat(row: Tensors, rows: int) -> Tensors:
    return {
        name: x.expand(rows, *x.shape).clone(memory_format=torch.contiguous_format)
        for name, x in row.items()
    }


def _vary_tensor(row: torch.Tensor, rows: int, limit: int, source: torch.Generator) -> torch.Tensor:
    """Make random rows within the example's range, since the model may refuse other values."""
    if not row.numel() or row.is_complex():
        return row.expand(rows, *row.shape).clone()
    finite = row.cpu().double().nan_to_num(0, 0, 0)
    low, high = float(finite.min()), float(finite.max())
    if limit:
        low, high = 0, limit - 1
    elif low == high and (row.is_floating_point() or not low):
        high += 1
    noise = torch.rand(rows, *row.shape, generator=source, dtype=torch.float64, device="cpu")
    # Rows differ in scale too, or their means and maxima would be all but equal.
    reach = torch.rand(rows, *[1] * row.ndim, generator=source, device="cpu") / 2 + 0.5
    if row.is_floating_point():
        return (low + noise * reach * (high - low)).to(row)
    return (low + noise * (high + 1 - low)).floor().to(row)


def vary(row: Tensors, rows: int, limits: Mapping[str, int], seed: int) -> Tensors:
    source = torch.Generator().manual_seed(seed)
    return {name: _vary_tensor(x, rows, limits.get(name, 0), source) for name, x in row.items()}


def cut(tensors: Tensors, rows: slice) -> Tensors:
    return {name: tensor[rows] for name, tensor in tensors.items()}


def clone(tensors: Tensors) -> Tensors:
    return {name: tensor.clone() for name, tensor in tensors.items()}


def _typical_size(tensor: torch.Tensor) -> float:
    """Give the mean magnitude, leaving out masked logits unless there is nothing else."""
    sizes = tensor.float().nan_to_num(0, 0, 0).abs()
    for chosen in (sizes > 0) & (sizes < _MASKED), sizes > 0:
        if chosen.any():
            return float(sizes[chosen].mean())
    return 0


def agree(a: Tensors, b: Tensors, same_kernels: bool = True) -> bool:
    """Whether two results differ only by rounding.

    Different kernels round differently, which can change an argmax. So unless `same_kernels`,
    floats get a wider tolerance and integers are not compared.
    """
    for name, left in a.items():
        right = b[name]
        if left.shape != right.shape:
            return False
        if left.is_floating_point() and left.numel():
            tolerance = max(1e-4 if same_kernels else 1e-2, 8 * torch.finfo(left.dtype).eps)
            margin = tolerance * _typical_size(left)
            if not torch.allclose(left.float(), right.float(), tolerance, margin, equal_nan=True):
                return False
        elif same_kernels and not torch.equal(left, right):
            return False
    return True


def _host_state() -> tuple[Any, ...]:
    return torch.get_rng_state(), np.random.get_state(), random.getstate()


def _set_host_state(state: tuple[Any, ...]) -> None:
    torch.set_rng_state(state[0])
    np.random.set_state(state[1])
    random.setstate(state[2])


def _digest(state: tuple[Any, ...]) -> bytes:
    return pickle.dumps((state[0].numpy(), *state[1:]))


class FixedRandomness:
    """Runs a function with the same draws each time, and leaves the caller's generators alone."""

    def __init__(self, device: torch.device) -> None:
        self._generator = torch.Generator(device) if device.type == "cuda" else None
        self.draws_on_host = self.draws_on_gpu = False

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        saved, generator = _host_state(), self._generator
        with (
            _cuda.drawing_from(generator.manual_seed(0)) if generator else contextlib.nullcontext()
        ):
            try:
                yield
            finally:
                self.draws_on_host |= _digest(_host_state()) != _digest(saved)
                self.draws_on_gpu |= bool(generator and generator.get_offset())
                _set_host_state(saved)

    def run(self, function: Function, inputs: Tensors) -> Tensors:
        """Call the function on a copy of the inputs, since it may change them."""
        with self.applied():
            return clone(function(clone(inputs)))


class Observer(_compat.DispatchMode):
    """Calls `notice` with each operation, its arguments and its result."""

    def __init__(self, notice: Callable[[Any, tuple[Any, ...], Any], None]) -> None:
        super().__init__()
        self._notice = notice

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        self._notice(func, args, result)
        return result


class Trace(NamedTuple):
    """What one call of a model did."""

    operations: set[Any]
    row_bytes: int  # of the largest tensor that a row needs
    index_limits: dict[str, int]  # of the inputs that go straight to an embedding


def trace(
    function: Function, row: Tensors, original: torch.nn.Module, randomness: FixedRandomness
) -> Trace:
    """Watch one call of `function`, which runs a copy of `original`."""
    inputs = repeat(row, 1)
    names = {tensor.untyped_storage().data_ptr(): name for name, tensor in inputs.items()}
    operations: set[Any] = set()
    limits: dict[str, int] = {}
    sizes = [tensor.nbytes for tensor in inputs.values()]

    def notice(operation: Any, args: tuple[Any, ...], result: Any) -> None:
        operations.add(operation.overloadpacket)
        if any(
            torch.is_tensor(x) and _storage_address(x) in originals for x in tree.leaves_of(args)
        ):
            raise ValueError(
                "the model reaches its layers through a lambda, a hook or a global, so its copy "
                "would still use the original's weights; reach them through self"
            )
        results = [x for x in tree.leaves_of(result) if isinstance(x, torch.Tensor)]
        if not operation.is_view:
            sizes.extend(
                x.nbytes for x in results if x.layout == torch.strided and x.shape not in shapes
            )
        name = (
            names.get(_storage_address(args[1]))
            if operation is torch.ops.aten.embedding.default
            else None
        )
        if name is not None and args[1].numel() == inputs[name].numel():
            limits[name] = min(len(args[0]), limits.get(name, len(args[0])))
        if operation.overloadpacket is _compat.aten_to_copy and _storage_address(args[0]) in names:
            converted.append(result)
            names[_storage_address(result)] = names[_storage_address(args[0])]

    shapes = {parameter.shape for parameter in original.parameters()}
    originals = set(map(_storage_address, (*original.parameters(), *original.buffers()))) - {0, -1}
    converted: list[torch.Tensor] = []  # kept, so that nothing else gets their addresses
    with randomness.applied(), Observer(notice):
        function(inputs)
    return Trace(operations, max(sizes), limits)


def _storage_address(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage().data_ptr()) if tensor.layout == torch.strided else -1


def is_repeatable(function: Function, rows: Tensors, randomness: FixedRandomness) -> bool:
    return agree(randomness.run(function, rows), randomness.run(function, rows))


@contextlib.contextmanager
def without_zeros(module: torch.nn.Module) -> Iterator[None]:
    """Fill all-zero parameters with noise, since they hide what the trained model will do."""
    zeros = [p.detach() for p in module.parameters() if p.is_floating_point() and not p.any()]
    source = torch.Generator().manual_seed(0)
    for tensor in zeros:
        tensor.copy_(torch.rand(tensor.shape, generator=source, device="cpu") / 20)
    try:
        yield
    finally:
        for tensor in zeros:
            tensor.zero_()


def why_not_batch(
    function: Function, row: Tensors, limits: dict[str, int], randomness: FixedRandomness
) -> str:
    """Say why rows cannot share a batch, or give "" if no row's answer depends on the others."""
    rows, others = vary(row, _ROWS, limits, 1), vary(row, _ROWS, limits, 2)
    try:
        together = randomness.run(function, rows)
    except Exception as error:
        return f"it fails on a batch of {_ROWS} rows ({type(error).__name__}: {error})"
    for kept in slice(0, 1), slice(_ROWS - 1, _ROWS):
        mixed = clone(others)
        for name, tensor in mixed.items():
            tensor[kept] = rows[name][kept]
        if not agree(cut(together, kept), cut(randomness.run(function, mixed), kept)):
            return "a row's answer depends on the other rows of its batch"
        # The random numbers that a row gets depend on its place, so skip this if the model draws.
        if not (randomness.draws_on_gpu or randomness.draws_on_host) and not agree(
            cut(together, kept), randomness.run(function, cut(rows, kept)), same_kernels=False
        ):
            return "a row's answer depends on the size of its batch or on its place there"
    return ""
