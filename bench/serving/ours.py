"""tenshm's ways to serve a job from Python and from the command. dense.c has C's."""

import contextlib
import json
import math
import subprocess
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from harness import GIB, perceptron
from harness.benchmark import TENSHM
from harness.perceptron import Floats

import tenshm
from serving.callers import TOLERANCE, Call, Connect, Job
from tenshm import Client, SharedModel

NAME = "model"
TIMEOUT_SECONDS = 20
MOST_DATASET_BYTES = GIB


def _connect(subject: str, opener: Callable[..., Any], _: int, request: Floats) -> dict[str, Call]:
    return {subject: partial(opener(NAME, TIMEOUT_SECONDS), request)}


def _publish(job: Job) -> tenshm.Weights:
    return tenshm.Weights.create(None, job.state, metadata={"activation": "relu"})


@contextlib.contextmanager
def dense_server(job: Job) -> Iterator[Connect]:
    with _publish(job) as weights:
        command = [TENSHM, "serve", weights.name, f"--name={NAME}", f"--device={job.device}"]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
            try:
                said = []
                for line in server.stderr or ():
                    if "serving" in line:
                        break
                    said.append(line)
                else:
                    raise ChildProcessError("".join(said))
                yield partial(_connect, "tenshm, Client", Client)
            finally:
                server.terminate()


@contextlib.contextmanager
def function(job: Job) -> Iterator[Connect]:
    with tenshm.serve(NAME, job.function(), example=job.inputs[0]):
        yield partial(_connect, "tenshm, function", Client)


@contextlib.contextmanager
def pinned_function(job: Job) -> Iterator[Connect]:
    with tenshm.serve(NAME, job.function(), example=job.inputs[0], pin_memory=True):
        yield partial(_connect, "tenshm, function, pinned", Client)


@contextlib.contextmanager
def shared_module(job: Job) -> Iterator[Connect]:
    import torch

    from tenshm.torch import share

    model = perceptron.as_module(job.state, "cpu")
    with share(model, example=torch.zeros(job.case.widths[0]), name=NAME, device=job.device):
        yield partial(_connect, "tenshm.torch", SharedModel.open)


def eval_rate(job: Job, rows_wanted: float) -> float:
    """The rows a second of `tenshm eval`, over the job's inputs again and again."""
    case, inputs = job.case, job.inputs
    least = math.ceil(2 * case.workers * case.rows / len(inputs))
    repeats = max(least, min(int(rows_wanted / len(inputs)), MOST_DATASET_BYTES // inputs.nbytes))
    rows = repeats * len(inputs)
    layouts: Any = {"x": ((rows, case.widths[0]), np.float32), "y": (rows, np.int32)}
    with _publish(job) as weights, tenshm.Dataset.declare(None, layouts) as data:
        data["x"].reshape(repeats, *inputs.shape)[:] = inputs
        data["y"].reshape(repeats, -1)[:] = job.outputs.argmax(1)
        data.publish()
        command = [TENSHM, "eval", weights.name, data.name, "--labels=y", f"--device={job.device}"]
        options = ["--json", f"--workers={case.workers}", f"--batch={case.rows}"]
        result = json.loads(subprocess.check_output([*command, *options], timeout=TIMEOUT_SECONDS))
    losses = np.log(np.exp(job.outputs).sum(1)) - job.outputs.max(1)
    np.testing.assert_allclose(result["loss"], losses.mean(), rtol=0, atol=TOLERANCE)
    return float(result["rows_per_second"])
