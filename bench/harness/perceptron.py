"""Random multilayer perceptrons with ReLU between their layers, for NumPy and for PyTorch."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
State = dict[str, Floats]


def random_state(widths: Sequence[int]) -> State:
    """The state_dict of sequential(widths), drawn as PyTorch would draw it."""
    random, state = np.random.default_rng(0), {}
    for layer, (inputs, outputs) in enumerate(itertools.pairwise(widths)):
        for kind, shape in ("weight", (outputs, inputs)), ("bias", (outputs,)):
            values = state[f"{2 * layer}.{kind}"] = random.random(shape, np.float32)
            values -= 0.5
            values *= 2 / inputs**0.5
    return state


def as_function(state: State) -> Callable[[Any], Any]:
    """The model as a NumPy function, which computes in float64 if its input is float64."""
    arrays = list(state.values())
    layers = [(weight.T, bias) for weight, bias in zip(arrays[::2], arrays[1::2], strict=True)]

    def apply(x: Any) -> Any:
        for depth, (weight, bias) in enumerate(layers):
            x = (np.maximum(x, 0, out=x) if depth else x) @ weight
            x += bias
        return x

    return apply


def sequential(widths: Sequence[int]) -> Any:
    from torch import nn  # Imported late, so that workers forked earlier never pay for it.

    pairs = itertools.pairwise(widths)
    layers = [part for pair in pairs for part in (nn.Linear(*pair), nn.ReLU(inplace=True))]
    return nn.Sequential(*layers[:-1])


def as_module(state: State, device: str) -> Any:
    import torch

    weights = list(state.values())[::2]
    module = sequential([weights[0].shape[1], *map(len, weights)])
    module.load_state_dict({name: torch.from_numpy(array) for name, array in state.items()})
    return module.requires_grad_(False).to(device)
