"""Saving a dataset. The files go to /dev/shm, so that no disk is timed, and each is checked."""

import contextlib
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import safetensors.numpy
from harness import GIB, MIB, TimedWork
from harness.benchmark import TENSHM, Benchmark, run

import tenshm
from files import library, loading

NAME = "saved"


def _check_packed(path: Path, size: int) -> None:
    with tenshm.Dataset.load(None, path) as dataset:
        loading.check_pixels(size)(dataset)
    path.unlink()


def _save(write: Callable[[Path], object], path: Path, size: int) -> Callable[[], None]:
    write(path)
    return partial(_check_packed if path.suffix == ".lz4" else loading.check_and_remove, path, size)


def _compare_writers(benchmark: Benchmark, folder: Path, size: int, suffixes: list[str]) -> None:
    source = folder / "source.npy"
    np.save(source, loading.make_pixels(size))
    with (
        contextlib.closing(library.Dataset(NAME, source, library.HOST)) as in_c,
        tenshm.Dataset.open(NAME) as dataset,
    ):
        writers: dict[str, Callable[[Path], object]] = {
            "tenshm, C": in_c.save,
            "tenshm, Python": dataset.save,
            "tenshm, command": partial(run, TENSHM, "save", NAME),
        }
        for suffix in suffixes:
            path = folder / f"saved{suffix}"
            subjects: dict[str, TimedWork] = {
                k: partial(_save, x, path, size) for k, x in writers.items()
            }
            if suffix == ".safetensors":
                peer = partial(safetensors.numpy.save_file, dict(dataset.items()))
                subjects["safetensors"] = partial(_save, peer, path, size)
            elif shutil.which("lz4"):
                pack = partial(run, "lz4", "-q", source)
                subjects["lz4"] = partial(_save, pack, folder / "saved.npy.lz4", size)
            benchmark.add_throughputs(f"save {loading.size_text(size)} as {suffix}", size, subjects)
        tenshm.remove(NAME)


def measure(benchmark: Benchmark, _: Path) -> None:
    with loading.in_memory() as folder:
        _compare_writers(benchmark, folder, 64 << 10, [".safetensors"])
        _compare_writers(benchmark, folder, GIB, [".safetensors"])
        _compare_writers(benchmark, folder, 256 * MIB, [".safetensors.lz4"])
