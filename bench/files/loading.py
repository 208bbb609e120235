"""Loading cached files into shared memory. Every load is checked, once its time is taken."""

import contextlib
import json
import os
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import harness
import numpy as np
import torch
from harness import GIB, MIB, TimedWork, machine
from harness.benchmark import TENSHM, Benchmark, run
from numpy.typing import NDArray

import tenshm
from files import library

NAME = "loaded"
SAMPLE_STRIDE = 65521
TILE_BYTES = 16 * MIB

Check = Callable[[tenshm.Dataset], None]


def make_pixels(size: int) -> NDArray[np.uint8]:
    """Rows of noise between dark margins, which LZ4 shrinks about as it does Fashion-MNIST."""
    random = np.random.default_rng(0)
    rows = random.integers(1, 256, (min(size, TILE_BYTES) // 32, 32), dtype=np.uint8)
    rows *= np.abs(np.arange(32) - 15.5) < random.integers(0, 18, (len(rows), 1))
    return np.tile(rows.reshape(-1), size // rows.size)


_TILE = make_pixels(TILE_BYTES)


def require_pixels(array: Any, size: int) -> None:
    """Check a sample of the last `size` bytes against make_pixels(size)."""
    tile = _TILE if size >= TILE_BYTES else make_pixels(size)
    sample = np.arange(size - 1, 0, -SAMPLE_STRIDE)
    if not np.array_equal(
        array.reshape(-1).view(np.uint8)[-size:][sample], tile[sample % len(tile)]
    ):
        raise AssertionError("the bytes are wrong")


def check_pixels(size: int) -> Check:
    return lambda dataset: require_pixels(dataset.values()[0], size)


def size_text(size: int) -> str:
    unit, name = (GIB, "GiB") if size >= GIB else (MIB, "MiB") if size >= MIB else (1024, "KiB")
    return f"{size // unit} {name}"


@contextlib.contextmanager
def in_memory() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        yield Path(folder)


def on_cores(count: int) -> list[str]:
    return ["taskset", "--cpu-list", ",".join(map(str, sorted(os.sched_getaffinity(0))[:count]))]


def _finish(check: Check, close: Callable[[], object] = lambda: None) -> None:
    with tenshm.Dataset.open(NAME) as dataset:
        try:
            check(dataset)
        finally:
            tenshm.remove(NAME)
            close()


def by_command(path: Path, check: Check, *prefix: str, device: str = "cpu") -> Callable[[], None]:
    run(*prefix, TENSHM, "load", NAME, path, f"--device={device}")
    return partial(_finish, check)


def ours(path: Path, check: Check, device: str = "cpu") -> dict[str, TimedWork]:
    def in_c() -> Callable[[], None]:
        dataset = library.Dataset(NAME, path, library.HOST if device == "cpu" else library.CUDA)
        return partial(_finish, check, dataset.close)

    def in_python() -> Callable[[], None]:
        return partial(_finish, check, tenshm.Dataset.load(NAME, path, device=device).close)

    command = partial(by_command, path, check, device=device)
    return {"tenshm, C": in_c, "tenshm, Python": in_python, "tenshm, command": command}


def check_and_remove(path: Path, size: int) -> None:
    require_pixels(np.memmap(path, mode="r"), size)
    path.unlink()


def _copy(target: Path, size: int, *command: str | Path) -> Callable[[], None]:
    run(*command, target)
    return partial(check_and_remove, target, size)


def _share_with_torch(path: Path, size: int) -> Callable[[], None]:
    array = np.load(path)["x"] if path.suffix == ".npz" else np.load(path)
    shared = torch.from_numpy(np.ascontiguousarray(array)).share_memory_()
    return partial(require_pixels, shared.numpy(), size)


def _report_memory(benchmark: Benchmark, scenario: str, path: Path) -> None:
    """The most private memory that the command was seen to have, and the dataset's size."""
    peak = 0
    with subprocess.Popen([TENSHM, "load", NAME, path, "--json"], stdout=subprocess.PIPE) as load:
        while load.poll() is None:
            lines = Path(f"/proc/{load.pid}/status").read_text().splitlines()
            fields = [line.split()[1] for line in lines if line.startswith(("RssAnon", "VmPTE"))]
            peak = max(peak, 1024 * sum(map(int, fields)))
        shared = json.loads(load.communicate()[0])["host_bytes"]
    tenshm.remove(NAME)
    benchmark.add(scenario, "tenshm, command", "private memory", peak / MIB, "MiB")
    benchmark.add(scenario, "tenshm, command", "shared memory", shared / MIB, "MiB")


def _subjects_on_array(path: Path, size: int) -> dict[str, TimedWork]:
    peer = partial(_share_with_torch, path, size)
    return {**ours(path, check_pixels(size)), "np.load, share_memory_": peer}


def npy(benchmark: Benchmark, scratch: Path) -> None:
    path = scratch / "pixels.npy"
    for size, rounds in (64 << 10, 21), (64 * MIB, 5), (2 * GIB, 3):
        scenario = f"{size_text(size)} .npy"
        np.save(path, make_pixels(size))
        with in_memory() as folder:
            copy = partial(_copy, folder / "copy", size, "cp", path)
            benchmark.add_throughputs(
                scenario, size, {**_subjects_on_array(path, size), "cp": copy}, rounds
            )
    _report_memory(benchmark, scenario, path)


def tenfold(benchmark: Benchmark, _: Path) -> None:
    """Load ten times the largest .npy once, from /dev/shm, as a disk would take long to fill."""
    size = 20 * GIB
    scenario, needed = f"{size_text(size)} .npy", 2.1 * size
    if needed > min(machine.memory_budget(), shutil.disk_usage("/dev/shm").free):
        benchmark.add(scenario, "tenshm, C", "skipped", needed / 1e9, "GB would not fit")
        return
    with in_memory() as folder:
        path = folder / "pixels.npy"
        tiles = np.lib.format.open_memmap(path, "w+", np.uint8, (size // TILE_BYTES, TILE_BYTES))
        with ThreadPoolExecutor(machine.cores()) as threads:
            list(threads.map(partial(np.copyto, src=_TILE), tiles))
        del tiles
        by_command(path, check_pixels(size))()  # A virtual machine is slow to supply fresh memory.
        copy = partial(_copy, folder / "copy", size, "cp", path)
        benchmark.add_throughputs(
            scenario, size, {**ours(path, check_pixels(size)), "cp": copy}, rounds=1
        )


def other_forms(benchmark: Benchmark, scratch: Path) -> None:
    size = 256 * MIB
    table = make_pixels(size).view(np.uint32).reshape(-1, 512)
    np.save(scratch / "fortran.npy", np.asfortranarray(table))
    np.savez(scratch / "stored.npz", x=table)
    for form, name in (".npy, Fortran order", "fortran.npy"), (".npz, stored", "stored.npz"):
        benchmark.add_throughputs(
            f"{size_text(size)} {form}", size, _subjects_on_array(scratch / name, size)
        )


def lz4(benchmark: Benchmark, scratch: Path) -> None:
    path = scratch / "pixels.safetensors.lz4"
    with tenshm.Dataset.create(None, {"x": make_pixels(GIB)}) as dataset:
        dataset.save(path)
    for cores in sorted({max(1, machine.cores() // 8), min(2, machine.cores()), machine.cores()}):
        command = partial(by_command, path, check_pixels(GIB), *on_cores(cores))
        subjects: dict[str, TimedWork] = {"tenshm, command": command}
        with in_memory() as folder:
            if cores == machine.cores():
                subjects = ours(path, check_pixels(GIB))
            if cores == min(2, machine.cores()) and shutil.which("lz4"):
                unpack = [*on_cores(cores), "lz4", "-dq", str(path)]
                subjects["lz4"] = partial(_copy, folder / "copy", GIB, *unpack)
            benchmark.add_throughputs(
                f"1 GiB in .lz4, {cores} core{'s' * (cores > 1)}", GIB, subjects
            )


def _contents(index: int) -> bytes:
    return b"x" * (50 + index % 100)


def _require_files(count: int, records: Any) -> None:
    if len(records) != count or bytes(records[count - 1]) != _contents(count - 1):
        raise AssertionError("the files' contents are wrong")


def _check_folder(count: int, dataset: tenshm.Dataset) -> None:
    _require_files(count, dataset["data"])


def _read_in_python(root: Path, count: int) -> Callable[[], None]:
    contents = []
    for group in sorted(os.listdir(root)):
        for name in sorted(os.listdir(f"{root}/{group}")):
            file = os.open(f"{root}/{group}/{name}", os.O_RDONLY)
            contents.append(os.read(file, 4096))
            os.close(file)
    return partial(_require_files, count, contents)


def folders(benchmark: Benchmark, _: Path) -> None:
    """The files lie in /dev/shm, since a million of them do not reliably stay cached."""
    for count, rounds in (100_000, 3), (1_000_000, 1):
        scenario, needed = f"{count:,} files", 6000 * count
        if needed > min(machine.memory_budget(), shutil.disk_usage("/dev/shm").free):
            benchmark.add(scenario, "tenshm, C", "skipped", needed / 1e9, "GB would not fit")
            continue
        with in_memory() as root:
            for index in range(count):
                if index % 1000 == 0:
                    os.mkdir(group := f"{root}/{index // 1000:04}")
                with open(f"{group}/{index % 1000:03}.txt", "wb", buffering=0) as file:
                    file.write(_contents(index))
            _report_memory(benchmark, scenario, root)
            subjects = ours(root, partial(_check_folder, count))
            subjects["Python loop"] = partial(_read_in_python, root, count)
            for subject, seconds in harness.median_seconds(subjects, rounds).items():
                benchmark.add(scenario, subject, "throughput", count / seconds, "files/s")
