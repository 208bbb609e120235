"""Checkpoints, tables, shards, images and PyTorch datasets.

The peer of each is its own library's read, followed by share_memory_() of each tensor. Private
memory is the peak of anonymous memory: for tenshm over the whole load, and for the peer over its
read alone.
"""

import argparse
import importlib
import math
import multiprocessing
import signal
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterable
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import harness
import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.feather
import pyarrow.parquet
import safetensors.torch
import torch
from harness import MIB
from harness.benchmark import Benchmark
from PIL import Image

import tenshm

SMALL, LARGE = 10**7, 2 * 10**9  # Bytes in the dataset.
SHARDS = 8
SIDE = 224
PEER = "library, share_memory_"
TIMED_ONCE = ("csv", "images", "torch-dataset")  # At 2 GB these take the longest.
CONTEXT = multiprocessing.get_context("forkserver")


class Source(NamedTuple):
    write: Callable[[Path, int], object]
    read: Callable[[Any], Any]  # The library's read of what open() gave.
    to_arrays: Callable[[Any], Iterable[Any]]  # What the peer shares.
    open: Callable[[Path], Any] = lambda folder: folder / "file"  # It is not timed.
    ours: Callable[[Any], tenshm.Dataset] = partial(tenshm.Dataset.load, None)


def _floats(size: int) -> Any:
    """Noise of `size` bytes, in rows of 1,000 floats."""
    tile = np.random.default_rng(0).standard_normal((2500, 1000), np.float32)
    return np.resize(tile, (size // 4000, 1000))


def _state(size: int) -> dict[str, Any]:
    parts = np.array_split(_floats(size), 50)
    return {f"layer{i}": torch.from_numpy(part) for i, part in enumerate(parts)}


def _table(size: int) -> Any:
    """An id and three measurements in each row."""
    rows, random = size // 32, np.random.default_rng(0)
    floats = {name: np.resize(random.standard_normal(10**6).round(6), rows) for name in "xyz"}
    return pa.table({"id": np.arange(rows), **floats})


def _columns(table: Any) -> Iterable[Any]:
    return (column.to_numpy() for column in table.columns)


def _write_model(folder: Path, size: int) -> None:
    (folder / "config.json").write_text("{}")
    safetensors.torch.save_file(_state(size), folder / "model.safetensors")


def _write_zstd(folder: Path, size: int) -> None:
    with pa.output_stream(folder / "file", compression="zstd") as stream:
        np.save(stream, _floats(size))


def _read_zstd(path: Path) -> Any:
    with pa.input_stream(path, compression="zstd") as stream:
        return np.lib.format.read_array(stream)


def _write_npy_shards(folder: Path, size: int) -> None:
    for i, part in enumerate(np.array_split(_floats(size), SHARDS)):
        np.save(folder / f"{i}.npy", part)


def _write_parquet_shards(folder: Path, size: int) -> None:
    table = _table(size // SHARDS)
    for i in range(SHARDS):
        pa.parquet.write_table(table, folder / f"{i}.parquet")


def _write_images(folder: Path, size: int) -> None:
    small = np.random.default_rng(0).integers(0, 256, (SIDE // 8, SIDE // 8, 3), np.uint8)
    (folder / "class").mkdir()
    Image.fromarray(small).resize((SIDE, SIDE)).save(folder / "class/0.jpg")
    content = (folder / "class/0.jpg").read_bytes()
    for i in range(size // (3 * SIDE * SIDE)):
        (folder / f"class/{i}.jpg").write_bytes(content)


def _read_images(folder: Path) -> list[Any]:
    return [np.asarray(Image.open(path)) for path in sorted(folder.glob("*/*.jpg"))]


def _write_size(folder: Path, size: int) -> None:
    (folder / "size").write_text(str(size))


def _size_in(folder: Path) -> int:
    return int((folder / "size").read_text())


def _open_rows(folder: Path) -> Any:
    x = torch.from_numpy(_floats(_size_in(folder)))
    return torch.utils.data.TensorDataset(x, torch.arange(len(x)))


def _read_rows(dataset: Any) -> Any:
    return torch.utils.data.default_collate([dataset[i] for i in range(len(dataset))])


def _same(value: Any) -> Any:
    return value


_create = partial(tenshm.Dataset.create, None)
SOURCES = {
    "checkpoint": Source(
        lambda folder, size: torch.save(_state(size), folder / "file"),
        partial(torch.load, weights_only=True, mmap=True),
        dict.values,
    ),
    "model-folder": Source(
        _write_model,
        lambda folder: safetensors.torch.load_file(folder / "model.safetensors"),
        dict.values,
        _same,
    ),
    "parquet": Source(
        lambda folder, size: pa.parquet.write_table(_table(size), folder / "file"),
        pa.parquet.read_table,
        _columns,
    ),
    "arrow": Source(
        lambda folder, size: pa.feather.write_feather(
            _table(size), folder / "file", "uncompressed"
        ),
        partial(pa.feather.read_table, memory_map=True),
        _columns,
    ),
    "csv": Source(
        lambda folder, size: pa.csv.write_csv(_table(size), folder / "file"),
        pa.csv.read_csv,
        _columns,
    ),
    "zstd": Source(_write_zstd, _read_zstd, lambda array: [array]),
    "npy-shards": Source(
        _write_npy_shards,
        lambda folder: np.concatenate([np.load(x, "r") for x in sorted(folder.iterdir())]),
        lambda array: [array],
        _same,
    ),
    "parquet-shards": Source(_write_parquet_shards, pa.parquet.read_table, _columns, _same),
    "images": Source(
        _write_images,
        _read_images,
        lambda images: [np.stack(images)],
        _same,
        partial(tenshm.Dataset.load, None, folder="images"),
    ),
    "arrow-stream": Source(
        _write_size, pa.table, _columns, lambda folder: _table(_size_in(folder)), _create
    ),
    "torch-dataset": Source(_write_size, _read_rows, _same, _open_rows, _create),
}


def _share(source: Source, read: Any) -> list[Any]:
    with warnings.catch_warnings(action="ignore"):  # Arrow's arrays are read-only.
        return [torch.as_tensor(array).share_memory_() for array in source.to_arrays(read)]


def _summary(arrays: Iterable[Any]) -> tuple[tuple[int, ...], bytes]:
    """The first array's shape and last row, by which each result is compared with the peer's."""
    first = np.asarray(next(iter(arrays)))
    return first.shape, first[-1].tobytes()


def _time_small(load: Callable[[], Any], summaries: set[object]) -> Callable[[], None]:
    result = load()
    return lambda: summaries.add(_summary(result))


def _require_agreement(summaries: set[object]) -> None:
    if len(summaries) != 1:
        raise AssertionError("tenshm and its peer have different values")


def small(benchmark: Benchmark, scratch: Path) -> None:
    for name, source in SOURCES.items():
        (folder := scratch / name).mkdir()
        source.write(folder, SMALL)
        opened = source.open(folder)
        summaries: set[object] = set()
        loads = {
            "tenshm": lambda s=source, x=opened: s.ours(x).values(),
            PEER: lambda s=source, x=opened: _share(s, s.read(x)),
        }
        subjects = {key: partial(_time_small, load, summaries) for key, load in loads.items()}
        benchmark.add_throughputs(f"{name}, 10 MB", SMALL, subjects, rounds=9)
        _require_agreement(summaries)


def _write_large(name: str, folder: Path) -> None:
    SOURCES[name].write(folder, LARGE)


def _load_large(name: str, subject: str, folder: Path, parent: Connection) -> None:
    """The parent watches this process's memory between the first message and the second."""
    source = SOURCES[name]
    for module in "tables", "delimited", "checkpoints", "images":
        importlib.import_module(f"tenshm._data.readers.{module}")  # As the peer's are imported.
    opened = source.open(folder)
    parent.send(None)
    parent.recv()
    started = harness.now()
    result = (source.read if subject == PEER else source.ours)(opened)
    parent.send(None)
    arrays = _share(source, result) if subject == PEER else result.values()
    parent.send((harness.now() - started, _summary(arrays)))


def _anonymous_bytes(pid: int | None) -> int:
    status = Path(f"/proc/{pid}/status").read_text()
    return 1024 * int(status.partition("RssAnon:")[2].split()[0])


def _measure_large(name: str, subject: str, folder: Path) -> tuple[float, int, object]:
    """Each load has a process of its own, whose allocators have kept no memory from another."""
    ours, theirs = CONTEXT.Pipe()
    process = CONTEXT.Process(target=_load_large, args=(name, subject, folder, theirs))
    process.start()
    theirs.close()
    ours.recv()
    peak = before = _anonymous_bytes(process.pid)
    ours.send(None)
    while not ours.poll(0.005):
        peak = max(peak, _anonymous_bytes(process.pid))
    ours.recv()
    seconds, summary = ours.recv()
    process.join()
    return seconds, peak - before, summary


def large(name: str, benchmark: Benchmark, folder: Path) -> None:
    CONTEXT.set_forkserver_preload(["torch"])
    writer = CONTEXT.Process(target=_write_large, args=(name, folder))
    writer.start()
    writer.join()
    turns = [
        {subject: _measure_large(name, subject, folder) for subject in ("tenshm", PEER)}
        for _ in range(1 if name in TIMED_ONCE else 3)
    ]
    _require_agreement({summary for turn in turns for _, _, summary in turn.values()})
    for subject in turns[0]:
        seconds = harness.percentile([turn[subject][0] for turn in turns], 0.5)
        private = math.ceil(max(turn[subject][1] for turn in turns) / MIB)
        benchmark.add(f"{name}, 2 GB", subject, "throughput", LARGE / seconds / 1e9, "GB/s")
        benchmark.add(f"{name}, 2 GB", subject, "private memory", private, "MiB")


def main() -> int:
    parts: dict[str, Callable[[Benchmark, Path], None]] = {
        "small": small,
        **{name: partial(large, name) for name in SOURCES},
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", action="append", choices=parts, help="run this part")
    benchmark = Benchmark("sources", parser)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that its files are removed.
    for part in benchmark.options.only or parts:
        with benchmark.part(part), tempfile.TemporaryDirectory(dir="/var/tmp") as scratch:
            parts[part](benchmark, Path(scratch))
    return benchmark.failed


if __name__ == "__main__":
    sys.exit(main())
