"""tenshm.train(), which drives the library's trainer over a sweep of multilayer perceptrons."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import operator
import os
from array import array
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from . import _core
from ._data.dataset import Dataset, Path
from ._data.options import parse_device
from ._data.weights import Weights

_LOSSES = ("cross-entropy", "mse")
_OPTIMIZERS = ("adam", "adamw", "sgd")

Metrics = dict[str, Any]


@dataclasses.dataclass
class Trial:
    """One combination of the hyperparameters, and its results after its last complete epoch.

    A score that does not apply, such as the accuracy under a mean squared error loss, is NaN.
    """

    hidden: tuple[int, ...]
    lr: float
    weight_decay: float
    seed: int
    epochs: int
    diverged: bool
    loss: float
    accuracy: float
    test_loss: float
    test_accuracy: float
    weights: dict[str, Any] = dataclasses.field(repr=False)
    metadata: dict[str, str] = dataclasses.field(repr=False)
    history: list[Metrics] = dataclasses.field(repr=False)
    published: Weights | None = dataclasses.field(default=None, repr=False)


def _check_count(what: str, value: Any, least: int) -> int:
    number = operator.index(value)
    if not least <= number < 2**63:
        raise ValueError(f"{what} is {number}; give a whole number from {least} to 2**63 - 1")
    return number


def _index_of_choice(what: str, value: str, choices: Sequence[str]) -> int:
    if value not in choices:
        raise ValueError(f"{what} is {value!r}; give one of {', '.join(choices)}")
    return choices.index(value)


def _as_list(what: str, values: Any) -> list[Any]:
    items = list(values) if np.iterable(values) else [values]
    if not items:
        raise ValueError(f"{what} is empty, which makes no trial; give at least one value")
    return items


def _pack_counts(what: str, values: Iterable[Any], least: int) -> bytes:
    return array("Q", [_check_count(what, value, least) for value in values]).tobytes()


def _pack_hidden(hidden: Any) -> tuple[bytes, ...]:
    if hidden is None:
        return ()
    items = list(hidden) if np.iterable(hidden) else [hidden]
    models = items if items and all(map(np.iterable, items)) else [items]
    return tuple(_pack_counts("a hidden width", widths, 1) for widths in models)


def _pack_rates(what: str, values: Any) -> bytes:
    return b"" if values is None else array("d", _as_list(what, values)).tobytes()


def _attach(stack: contextlib.ExitStack, data: Any) -> Dataset | None:
    if data is None or isinstance(data, Dataset):
        return data
    dataset = Dataset.open(data) if isinstance(data, str) else Dataset.create(None, data)
    return stack.enter_context(dataset)


def _attach_init(stack: contextlib.ExitStack, init: Any) -> Dataset | None:
    if isinstance(init, str | os.PathLike):
        return stack.enter_context(Dataset.load(None, init))
    if init is None or isinstance(init, Dataset):
        return init
    return stack.enter_context(Dataset.create(None, init, device="cpu"))


def _run(
    trainer: _core.Trainer, on_metrics: Callable[[Metrics], object] | None
) -> list[list[Metrics]]:
    """Train to the end, and give each trial's metrics for each epoch."""
    histories: list[list[Metrics]] = [[] for _ in trainer.trials()]
    try:
        more = True
        while more:
            more = trainer.advance()
            for metrics in map(json.loads, iter(trainer.next_metrics, None)):
                if metrics["event"] == "epoch":
                    histories[metrics["trial"]].append(metrics)
                if on_metrics:
                    on_metrics(metrics)
    finally:
        trainer.save()
    return histories


def _collect_trials(
    trainer: _core.Trainer, histories: list[list[Metrics]], publish: str | None
) -> list[Trial]:
    trials = []
    fields: tuple[Any, ...]
    for number, (widths, *figures) in enumerate(trainer.trials()):
        with trainer.weights(Dataset, number) as state:
            weights = {name: np.array(state[name]) for name in state}
            fields = tuple(array("Q", widths)), *figures, weights, state.metadata, histories[number]
        trials.append(Trial(*fields))
        if publish is not None:
            name = f"{publish}-{number}" if len(histories) > 1 else publish
            with contextlib.suppress(FileNotFoundError):  # Anyone may remove a name.
                trials[-1].published = Weights.open(name)
    return trials


def train(
    dataset: Any,
    *,
    input: str = "x",
    labels: str = "y",
    test: Any = None,
    hidden: int | Iterable[int] | Iterable[Iterable[int]] | None = None,
    lr: float | Iterable[float] = 1e-3,
    weight_decay: float | Iterable[float] | None = None,
    seed: int | Iterable[int] = 0,
    init: Any = None,
    activation: str | None = None,
    output_activation: str | None = None,
    layers: str | None = None,
    input_scale: float | None = None,
    classes: int | None = None,
    loss: str = "cross-entropy",
    optimizer: str = "adam",
    momentum: float = 0,
    batch: int = 64,
    epochs: int = 1,
    shuffle: bool = True,
    device: object = "auto",
    stream: bool = False,
    out: Path | None = None,
    resume: bool = False,
    replace: bool = False,
    publish: str | None = None,
    keep: bool = False,
    on_metrics: Callable[[Metrics], object] | None = None,
    log_every: int | None = None,
) -> list[Trial]:
    """Train one trial for each combination of `hidden`, `lr`, `weight_decay` and `seed`.

    The arguments are the options of `tenshm train`. `dataset` and `test` are each a Dataset, its
    name, or a mapping of arrays; `init` is a file or a state_dict. `hidden` is one model's widths,
    or a list of such. Published weights last while the trials are held, or with `keep` until they
    are removed. If Ctrl-C or `on_metrics` raises, the last whole epoch is first saved to `out`.
    """
    if input_scale == 0:
        raise ValueError("an input_scale of 0 would erase the input")
    seeds = _pack_counts("a seed", _as_list("seed", seed), 0)
    lists = (
        _pack_hidden(hidden),
        _pack_rates("lr", lr),
        _pack_rates("weight_decay", weight_decay),
        seeds,
    )
    outputs = 0 if classes is None else _check_count("classes", classes, 1)
    period = 0 if log_every is None else _check_count("log_every", log_every, 1)
    method = (
        _index_of_choice("loss", loss, _LOSSES),
        _index_of_choice("optimizer", optimizer, _OPTIMIZERS),
        momentum,
    )
    settings = (
        parse_device(device),
        (input, labels, stream),
        (activation, output_activation, layers, input_scale or 0, outputs),
        (*method, _check_count("batch", batch, 1), _check_count("epochs", epochs, 1), shuffle),
        (period, publish, keep * _core.KEEP),
        (None if out is None else os.fsencode(out), resume, replace),
    )
    with contextlib.ExitStack() as stack:
        ring = _core.Ring._create(None, 0, _core.Trainer.metrics_bytes(lists), 0, False)
        stack.callback(ring.close)
        objects = _attach(stack, dataset), _attach(stack, test), _attach_init(stack, init), ring
        trainer = _core.Trainer.create(objects, lists, settings)
        stack.callback(trainer.close)
        return _collect_trials(trainer, _run(trainer, on_metrics), publish)
