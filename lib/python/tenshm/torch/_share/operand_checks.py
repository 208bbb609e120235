"""Keeping a request's values from failing a kernel's assertion, which would end the CUDA context.

Operands that a kernel would assert on are checked first. Run through Python, a bad one raises at
once. A graph cannot raise, so there it is replaced by a harmless one, and sets off an alarm.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten

# The functions that commonly lead to the operations in _RULES.
_SUSPECT = re.compile(
    "embedding|index|gather|scatter|take|put|etitem|one_hot|entropy|nll|assert|"
    "multinomial|bernoulli|poisson|normal$"
)


class DispatchMode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # which spares importing it


class Fence(DispatchMode):
    def __init__(self, device: torch.device, raises: bool) -> None:
        super().__init__()
        self._device, self._raises = device, raises
        self.alarm: torch.Tensor | None = None  # true if an operand was replaced
        self.checks = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if rule := _RULES.get(func.overloadpacket):
            rule(self, args := list(args))
        return func(*args, **kwargs or {})

    def _vet(
        self, given: torch.Tensor, safe: torch.Tensor, kind: type[Exception], text: str
    ) -> torch.Tensor:
        self.checks += 1
        differs = (given != safe).any()
        # An index on the CPU may be for a tensor on the GPU, and is no part of a graph.
        if self._raises or given.device != self._device:
            if differs:
                raise kind(text)
            return given
        self.alarm = differs if self.alarm is None else self.alarm | differs
        return safe

    def _within(self, index: torch.Tensor, size: int, wraps: bool = False) -> torch.Tensor:
        text = f"an index is out of range for an axis of size {size}"
        return self._vet(index, index.clamp(-size if wraps else 0, size - 1), IndexError, text)

    def _rows(self, args: list[Any]) -> None:
        args[1] = self._within(args[1], len(args[0]))

    def _bags(self, args: list[Any]) -> None:
        self._rows(args)
        offsets = args[2]
        safe = offsets.clamp(0, len(args[1])) * (offsets[:-1] <= offsets[1:]).all()
        args[2] = self._vet(offsets, safe, IndexError, "an offset is out of range or out of order")

    def _along_axis(self, args: list[Any], wraps: bool = False) -> None:
        wraps |= args[0].is_sparse
        args[2] = self._within(args[2], args[0].shape[args[1]] if args[0].ndim else 1, wraps)

    def _flat(self, args: list[Any]) -> None:
        args[1] = self._within(args[1], args[0].numel(), wraps=True)

    def _subscripts(self, args: list[Any]) -> None:
        args[1], axis = list(args[1]), 0
        for place, index in enumerate(args[1]):
            is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
            if index is not None and not is_mask:
                args[1][place] = self._within(index, args[0].shape[axis], wraps=True)
            axis += index.ndim if is_mask else 1

    def _mask(self, args: list[Any]) -> None:
        target, mask, source = args
        fits = torch.broadcast_tensors(target, mask)[1].sum() <= source.numel()
        text = "a mask has more places than there are values to fill them"
        args[1] = self._vet(mask, mask & fits, IndexError, text)

    def _classes(self, args: list[Any]) -> None:
        scores, labels, _, _, ignored = args
        classes = scores.shape[scores.ndim > 1]
        safe = labels.where(labels == ignored, labels.clamp(0, classes - 1))
        args[1] = self._vet(labels, safe, IndexError, f"a label is not one of {classes} classes")

    def _chances(self, args: list[Any]) -> None:
        weights = args[0]
        usable = (weights.amin(-1, True) >= 0) & (weights.sum(-1, True) > 0)
        safe = weights.where(usable & weights.amax(-1, True).isfinite(), 1)
        text = "cannot sample from NaN, infinite, negative or all-zero probabilities"
        args[0] = self._vet(weights, safe, ValueError, text)

    def _probabilities(self, args: list[Any], places: slice) -> None:
        text = "a probability is not in [0, 1]"
        args[places] = (
            self._vet(x, x.nan_to_num().clamp(0, 1), ValueError, text) if torch.is_tensor(x) else x
            for x in args[places]
        )

    def _spreads(self, args: list[Any], places: slice) -> None:
        text = "cannot sample with a NaN or negative rate or deviation"
        args[places] = (
            self._vet(x, x.where(x >= 0, 0), ValueError, text) if torch.is_tensor(x) else x
            for x in args[places]
        )

    def _assertion(self, args: list[Any]) -> None:
        holds = args[0].bool()
        args[0] = self._vet(holds, torch.ones_like(holds), AssertionError, "".join(args[1:]))


# Gives the context in which to run a model.
Placement = Callable[[Fence], Any]


def _rules_for(rule: Callable[..., None], names: str, **how: Any) -> dict[Any, Any]:
    return {getattr(aten, name): functools.partial(rule, **how) for name in names.split()}


_RULES = {
    **_rules_for(Fence._rows, "embedding embedding_renorm_"),
    **_rules_for(Fence._bags, "_embedding_bag _embedding_bag_forward_only"),
    **_rules_for(Fence._along_axis, "gather index_select index_add index_add_"),
    **_rules_for(Fence._along_axis, "index_copy index_copy_ index_reduce index_reduce_"),
    **_rules_for(Fence._along_axis, "scatter scatter_ scatter_add scatter_add_"),
    **_rules_for(Fence._along_axis, "scatter_reduce scatter_reduce_"),
    **_rules_for(Fence._along_axis, "index_fill index_fill_", wraps=True),
    **_rules_for(Fence._flat, "take put put_"),
    **_rules_for(Fence._subscripts, "index index_put index_put_ _index_put_impl_"),
    **_rules_for(Fence._subscripts, "_unsafe_index _unsafe_index_put"),
    **_rules_for(Fence._mask, "masked_scatter masked_scatter_"),
    **_rules_for(Fence._classes, "nll_loss_forward nll_loss2d_forward"),
    **_rules_for(Fence._chances, "multinomial"),
    **_rules_for(Fence._probabilities, "binary_cross_entropy", places=slice(2)),
    **_rules_for(Fence._probabilities, "bernoulli", places=slice(-1, None)),
    **_rules_for(Fence._probabilities, "bernoulli_", places=slice(1, 2)),
    **_rules_for(Fence._spreads, "poisson", places=slice(1)),
    **_rules_for(Fence._spreads, "normal", places=slice(1, 2)),
    **_rules_for(Fence._assertion, "_assert_async"),
}


def is_needed(operations: Collection[Any]) -> bool:
    return not _RULES.keys().isdisjoint(operations)


@functools.lru_cache(maxsize=4096)
def _is_suspect(name: str) -> bool:
    return bool(_SUSPECT.search(name))


class _AroundSuspects(TorchFunctionMode):
    """A fence around every operation would make a model several times slower in Python."""

    def __init__(self, fence: Fence) -> None:
        super().__init__()
        self._fence = fence

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not _is_suspect(getattr(func, "__name__", "")):
            return func(*args, **kwargs or {})
        with self._fence:
            return func(*args, **kwargs or {})


def place(run: Callable[[], Any], device: torch.device) -> Placement | None:
    """Try a model out, to learn where it needs a fence.

    The functions that it calls may hide its operations, as TorchScript and extensions do.
    """
    everywhere, narrow = Fence(device, raises=True), Fence(device, raises=True)
    with everywhere:
        run()
    if not everywhere.checks:
        return None
    with _AroundSuspects(narrow):  # apart, or it would see the other's calls as the model's
        run()
    return _AroundSuspects if narrow.checks == everywhere.checks else lambda fence: fence
