"""The cases: a network, what its workers send, and how many of them there are."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from serving.models import networks

DISTINCT_REQUESTS = 4  # A worker takes turns with these, so that a stale answer shows.
GAMES_IN_A_REQUEST = 16

Request = tuple[Any, ...]  # A NumPy array for each of the network's inputs.
Input = tuple[tuple[int, ...], type]  # The shape of a row, and its dtype.


@dataclasses.dataclass(frozen=True)
class Case:
    title: str
    workers: int
    network: Callable[[], Any]
    inputs: tuple[Input, ...]
    searches: bool = False  # Whether its workers play connect four, or send random rows.

    def __str__(self) -> str:
        return f"{self.title}, {self.workers} workers"

    @property
    def rows(self) -> int:
        """The rows in a request."""
        return GAMES_IN_A_REQUEST if self.searches else 1

    def build(self, device: str = "cpu") -> Any:
        """The network, with the same weights in every process."""
        torch.manual_seed(0)
        return self.network().eval().requires_grad_(False).to(device)

    def requests(self, rank: int) -> list[Request]:
        """Random rows, with no batch axis, that no other worker sends."""
        random = np.random.default_rng(rank)

        def draw(shape: tuple[int, ...], dtype: Any) -> Any:
            if dtype is np.float32:
                return random.standard_normal(shape, dtype)
            return random.integers(2 if dtype is np.bool_ else 256, size=shape).astype(dtype)

        return [tuple(draw(*each) for each in self.inputs) for _ in range(DISTINCT_REQUESTS)]


def cases_for(device: str) -> list[Case]:
    """On the CPU the networks are smaller, and the workers fewer."""
    large = device == "cuda"
    workers, searchers, memory = (64, 12, 512) if large else (8, 2, 64)
    linear = partial(torch.nn.Linear, 1000, 1000)
    board = partial(networks.BoardResNet, *((10, 128) if large else (2, 16)))
    atari = partial(networks.AtariPolicy, memory)
    four = partial(networks.ConnectFourResNet, *((6, 64) if large else (1, 8)))
    state: Input = (memory,), np.float32
    position: tuple[Input, ...] = ((2, 6, 7), np.float32), ((7,), np.bool_)
    return [
        Case("Linear(1000, 1000)", workers, linear, (((1000,), np.float32),)),
        Case("board ResNet", workers, board, (((16, 9, 9), np.float32),)),
        Case("Atari CNN and LSTM", workers, atari, (((4, 84, 84), np.uint8), state, state)),
        Case("connect-four search", searchers, four, position, searches=True),
    ]


def as_tuple(outputs: Any) -> tuple[Any, ...]:
    return outputs if isinstance(outputs, tuple) else (outputs,)
