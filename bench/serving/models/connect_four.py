"""Monte Carlo tree search for connect four, in Python: workers with work of their own.

A player's stones are the bits of an integer. Each column has seven bits, from the bottom up, and
the seventh stays clear so that no line of four runs from one column into the next.
"""

import math
import random
from typing import Any

import numpy as np

COLUMNS, ROWS = 7, 6
SIMULATIONS_FOR_A_MOVE = 100
EXPLORATION = 1.5

_BITS = np.array([[7 * x + y for x in range(COLUMNS)] for y in range(ROWS)], np.uint64)
_FULL_BOARD = sum(1 << bit for bit in _BITS.ravel().tolist())
_TOP_BITS = [(column, 1 << bit) for column, bit in enumerate(_BITS[-1].tolist())]


def _has_four(stones: int) -> bool:
    for direction in 1, 6, 7, 8:
        pairs = stones & (stones >> direction)
        if pairs & (pairs >> 2 * direction):
            return True
    return False


class _Position:
    """`mover` has the stones of the player to move. `result` is for the other, once it is over."""

    __slots__ = "children", "mover", "moves", "other", "priors", "result", "totals", "visits"

    def __init__(self, mover: int = 0, other: int = 0) -> None:
        self.mover, self.other = mover, other
        self.result = 1 if _has_four(other) else 0 if mover | other == _FULL_BOARD else None
        self.moves: list[int] | None = None  # Until the network has seen it.

    def expand(self, priors: list[float]) -> None:
        taken = self.mover | self.other
        self.moves = [column for column, top in _TOP_BITS if not taken & top]
        self.priors, self.visits, self.totals = priors, [0] * COLUMNS, [0.0] * COLUMNS
        self.children: list[_Position | None] = [None] * COLUMNS

    def most_promising(self, moves: list[int]) -> int:
        """AlphaZero's rule: a move's mean value, and a bonus that shrinks with its visits."""
        visits, totals, priors = self.visits, self.totals, self.priors
        weight = EXPLORATION * math.sqrt(1 + sum(visits))
        return max(
            moves, key=lambda x: totals[x] / (visits[x] or 1) + weight * priors[x] / (1 + visits[x])
        )

    def after(self, move: int) -> "_Position":
        if (child := self.children[move]) is None:
            taken = self.mover | self.other
            stone = (taken + (1 << 7 * move)) & ~taken  # The carry stops at the first free bit.
            child = self.children[move] = _Position(self.other, self.mover | stone)
        return child


_Path = list[tuple[_Position, int]]


def _back_up(path: _Path, value: float) -> None:
    for position, move in reversed(path):
        position.visits[move] += 1
        position.totals[move] += value
        value = -value


class Games:
    """Games of self-play that are searched together. Each gives one row of every request."""

    def __init__(self, count: int, seed: int) -> None:
        self._random = random.Random(seed)
        self._roots = [_Position() for _ in range(count)]
        self._leaves: list[tuple[_Position, _Path]] = []

    def _find_leaf(self, game: int) -> tuple[_Position, _Path]:
        while True:
            position = self._roots[game]
            if position.moves and sum(position.visits) >= SIMULATIONS_FOR_A_MOVE:
                position = position.after(*self._random.choices(range(COLUMNS), position.visits))
                position = self._roots[game] = position if position.result is None else _Position()
            path: _Path = []
            while moves := position.moves:
                move = position.most_promising(moves)
                path.append((position, move))
                position = position.after(move)
            if position.result is None:
                return position, path
            _back_up(path, position.result)

    def request(self) -> tuple[Any, Any]:
        """The boards that the network must see next, and their legal columns."""
        self._leaves = [self._find_leaf(game) for game in range(len(self._roots))]
        stones = np.array([(leaf.mover, leaf.other) for leaf, _ in self._leaves], np.uint64)
        boards = ((stones[:, :, None, None] >> _BITS) & np.uint64(1)).astype(np.float32)
        return boards, boards[:, 0, -1] + boards[:, 1, -1] == 0

    def learn(self, priors: Any, values: Any) -> None:
        """Take the answer to the last request."""
        answers = zip(self._leaves, priors.tolist(), values.tolist(), strict=True)
        for (leaf, path), prior, value in answers:
            leaf.expand(prior)
            _back_up(path, -value)
