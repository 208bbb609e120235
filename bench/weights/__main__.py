"""Publishing and refreshing weights, beside load_state_dict() into and out of a shared model."""

import argparse
import contextlib
import itertools
import sys
import tempfile
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import harness
import safetensors.torch
import torch
from harness import perceptron
from harness.benchmark import TENSHM, Benchmark, run

import tenshm
import tenshm.torch

# The widths, and the rounds. An odd number of them ends on other weights than the first.
MODELS = {
    "18 KB": ((4, 64, 64, 2), 101),
    "4 MB": ((1000, 1000), 101),
    "400 MB": ((2500,) * 17, 7),
}
FILE_ROUNDS = 3
LIMIT_SECONDS = 30

State = Mapping[str, Any]


def views(weights: tenshm.Weights) -> State:
    return {name: torch.from_dlpack(weights.view(name)) for name in weights}


class Trial:
    """Every subject on one model. Each publishes two states in turn."""

    def __init__(self, benchmark: Benchmark, scenario: str) -> None:
        self._benchmark, self._scenario, self._device = benchmark, scenario, benchmark.device
        self._widths, self._rounds = MODELS[scenario]
        self._arrays = perceptron.random_state(self._widths)
        first = self._model().state_dict()
        self._states = first, {name: -tensor for name, tensor in first.items()}
        self._wait()

    def _model(self) -> Any:
        return perceptron.as_module(self._arrays, self._device)

    def _wait(self) -> None:
        if self._benchmark.on_gpu:
            torch.cuda.synchronize()

    def _time(
        self, subject: str, steps: Mapping[str, Callable[[int], object]], rounds: int
    ) -> None:
        """Each step gets the number of the state whose turn it is."""

        def take(step: Callable[[int], object], turns: Any) -> Callable[[], None]:
            step(next(turns))
            return lambda: None

        subjects = {name: partial(take, x, itertools.cycle((1, 0))) for name, x in steps.items()}
        for measure, seconds in harness.median_seconds(subjects, rounds).items():
            self._benchmark.add(self._scenario, subject, measure, 1e3 * seconds, "ms")

    def _require_last(self, seen: State) -> None:
        for name, tensor in self._states[1].items():
            if not torch.equal(seen[name].to(self._device), tensor):
                raise AssertionError(f"{name} is not what was published")

    def in_c(self) -> None:
        shape = ",".join(map(str, self._widths))
        command = ["bench/weights/publish", shape, self._device, str(self._rounds)]
        self._benchmark.relay(command, LIMIT_SECONDS, self._scenario)

    def in_python(self) -> None:
        with (
            tenshm.Weights.create(None, self._states[0]) as writer,
            tenshm.Weights.open(writer.name) as reader,
        ):
            seen = views(reader)
            steps = {
                "publish": lambda turn: writer.publish(self._states[turn]),
                "refresh": lambda _: reader.refresh(),
            }
            self._time("tenshm, Python", steps, self._rounds)
            self._require_last(seen)

    def into_served_module(self) -> None:
        with tenshm.torch.share(self._model(), example=torch.zeros(self._widths[0])) as shared:
            steps = {"publish": lambda turn: shared.load_state_dict(self._states[turn])}
            self._time("tenshm.torch", steps, self._rounds)
            self._require_last(shared.state_dict())

    def in_pytorch(self) -> None:
        """It writes in place, so a reader that wants a steady model takes a copy."""
        shared, own = self._model().share_memory(), self._model()

        def load(model: Any, state: State) -> None:
            model.load_state_dict(state)
            self._wait()

        steps = {
            "publish": lambda turn: load(shared, self._states[turn]),
            "refresh": lambda _: load(own, shared.state_dict()),
        }
        self._time("load_state_dict", steps, self._rounds)
        self._require_last(own.state_dict())

    def from_files(self) -> None:
        with contextlib.ExitStack() as stack:
            folder = stack.enter_context(tempfile.TemporaryDirectory(dir="/dev/shm"))
            paths = [f"{folder}/{turn}.safetensors" for turn in (0, 1)]
            for state, path in zip(self._states, paths, strict=True):
                safetensors.torch.save_file(state, path)

            run(TENSHM, "publish", "weights", paths[0], f"--device={self._device}")
            stack.callback(tenshm.remove, "weights")
            steps = {"publish a file": lambda turn: run(TENSHM, "publish", "weights", paths[turn])}
            self._time("tenshm, command", steps, FILE_ROUNDS)
            self._require_last(views(stack.enter_context(tenshm.Weights.open("weights"))))

            shared = self._model().share_memory()

            def load(turn: int) -> None:
                shared.load_state_dict(safetensors.torch.load_file(paths[turn]))
                self._wait()

            self._time("load_state_dict", {"publish a file": load}, FILE_ROUNDS)
            self._require_last(shared.state_dict())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    benchmark = Benchmark("weights", parser)
    for scenario in benchmark.options.models:
        trial = Trial(benchmark, scenario)
        for step in (
            trial.in_c,
            trial.in_python,
            trial.into_served_module,
            trial.in_pytorch,
            trial.from_files,
        ):
            with benchmark.part(scenario):
                step()
    return benchmark.failed


if __name__ == "__main__":
    sys.exit(main())
