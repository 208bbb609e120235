"""Capturing a model for the graph engine: a graph for each of a few batch sizes, in each lane."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from ..._data.arrays import Entry
from ..._serving.message import name_of_key
from .. import _compat, _cuda
from . import probe
from .probe import FlatModel, Tensors

# Lane._replay() finds a graph's seed by watching for the tensor that is filled with this number, so
# it must be one that nothing else would use.
_SEED = 0x5EED_7E45_0A11


class Mismatch(RuntimeError):
    """A graph does not do what the model does."""


def entries(tensors: Tensors) -> tuple[Entry, ...]:
    """Give tensors to the extension, under a client's names for them, without synchronizing."""
    return tuple(
        Entry(name and name_of_key(name), torch.utils.dlpack.to_dlpack(tensor))
        for name, tensor in tensors.items()
    )


def batch_sizes(max_rows: int) -> list[int]:
    """Give the sizes to capture, largest first. A batch is seldom padded by more than a third."""
    powers = [1 << exponent for exponent in range(max_rows.bit_length())]
    between = [size * 3 // 2 for size in powers if 8 <= size <= 64]
    return sorted({max_rows, *(size for size in powers + between if size < max_rows)}, reverse=True)


class _NormalWithoutWait(TorchFunctionMode):
    """torch.normal() may wait for the GPU to check its deviations. This draws the same numbers."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (
            func is torch.normal
            and not kwargs
            and len(args) == 2
            and all(map(torch.is_tensor, args))
        ):
            # The operand checks turn this assertion into their error flag.
            _compat.assert_async((args[1] >= 0).all())
            mean, deviation = torch.broadcast_tensors(*args)
            return mean.new_empty(mean.shape).normal_().mul_(deviation).add_(mean)
        return func(*args, **kwargs or {})


class _Graph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    outputs: Tensors
    error_flag: torch.Tensor | None


def _address(tensor: torch.Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


class Lane:
    """A set of graphs that never run at once, and so share their inputs and working memory."""

    def __init__(self, function: FlatModel, row: Tensors, sizes: list[int], normal: bool) -> None:
        device = next(iter(row.values())).device
        self._function, self._row = function, row
        self._stream = _cuda.borrow_stream(self, device)
        self._generator = torch.Generator(device)
        self._pool = torch.cuda.graph_pool_handle()
        self._mode = _NormalWithoutWait if normal else contextlib.nullcontext
        self._seed_words: dict[int, torch.Tensor] = {}
        with _cuda.on_side_stream(self._stream), _cuda.drawing_from(self._generator):
            self._inputs = probe.repeat(row, sizes[0])
            self._graphs = {rows: self._capture(rows) for rows in sizes}

    def _capture(self, rows: int) -> _Graph:
        inputs = probe.cut(self._inputs, slice(rows))
        self._function(warm_up_inputs := probe.clone(inputs))
        # A model that changes its inputs would go on changing the rows that pad a batch.
        changes_inputs = any(map(_compat.version_of, warm_up_inputs.values()))
        del warm_up_inputs
        capture = _cuda.Capture(self._generator, self._pool)
        with capture.running():
            with self._mode():
                outputs = self._function(probe.clone(inputs) if changes_inputs else inputs)
            # A bad row that stayed in the inputs would pad later batches and make them fail too.
            if (error_flag := self._function.error_flag) is not None:
                for name, tensor in inputs.items():
                    torch.where(error_flag, self._row[name], tensor, out=tensor)
            return _Graph(capture.end(), outputs, error_flag)

    def verify(self, limits: Mapping[str, int]) -> None:
        """Compare each graph with the model, on rows that it was not captured with."""
        with _cuda.on_side_stream(self._stream), _cuda.drawing_from(self._generator):
            for name, rows in probe.vary(self._row, max(self._graphs), limits, 3).items():
                self._inputs[name].copy_(rows)
            for size, (_, outputs, _) in self._graphs.items():
                self._generator.manual_seed(_SEED)
                expected = self._function(probe.clone(probe.cut(self._inputs, slice(size))))
                self._replay(size)
                if not probe.agree(expected, outputs):
                    raise Mismatch(f"its graph for {size} row(s) gives other results than it does")
            self._stream.synchronize()

    def _replay(self, rows: int) -> None:
        """Replay a graph, and note where PyTorch writes the generator's seed for it.

        The engine launches graphs without PyTorch. It must write a new seed there each time, or
        every launch would draw the same random numbers.
        """

        def notice(operation: Any, args: tuple[Any, ...], _: Any) -> None:
            if operation is torch.ops.aten.fill_.Scalar and args[1] == _SEED:
                self._seed_words[rows] = args[0]

        self._generator.manual_seed(_SEED)
        with probe.Observer(notice):
            self._graphs[rows].graph.replay()
        if self._generator.get_offset() and rows not in self._seed_words:
            raise Mismatch("it draws, and this PyTorch does not show where a graph keeps its seed")

    def describe(self, number: int) -> list[tuple[Any, ...]]:
        """Give the fields of a struct tenshm_graph for each graph."""
        return [
            (
                graph.raw_cuda_graph_exec(),
                number,
                entries(probe.cut(self._inputs, slice(rows))),
                entries(outputs),
                _address(self._seed_words.get(rows)),
                _address(error_flag),
            )
            for rows, (graph, outputs, error_flag) in self._graphs.items()
        ]
