"""Loading, uploading and gathering to GPU memory. Each result is checked against its peer's."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import safetensors.numpy
import safetensors.torch
import torch
from harness import GIB, TimedWork
from harness.benchmark import Benchmark

import tenshm
from files import library, loading

GPU = torch.device("cuda:0")


def finished() -> Callable[[], object]:
    torch.cuda.synchronize()
    return lambda: None


def require_equal(ours: torch.Tensor, theirs: torch.Tensor) -> None:
    if not torch.allclose(ours.float(), theirs.float(), rtol=1e-6, atol=0):
        raise AssertionError("tenshm and its peer disagree")


def load_model(benchmark: Benchmark, path: Path) -> None:
    def peer() -> Callable[[], object]:
        tensors = safetensors.torch.load_file(path, device=str(GPU))
        torch.cuda.synchronize()
        return tensors.clear

    def check(dataset: tenshm.Dataset) -> None:
        for name, tensor in expected.items():
            ours = torch.from_dlpack(dataset.view(name))
            if not torch.equal(ours.view(torch.uint8), tensor.view(torch.uint8)):
                raise AssertionError("tenshm and its peer disagree")

    expected = safetensors.torch.load_file(path, device=str(GPU))
    peer()()  # PyTorch's allocator now holds the memory that it needs.
    subjects = {**loading.ours(path, check, "cuda"), "safetensors": peer}
    benchmark.add_throughputs("2 GiB .safetensors to the GPU", path.stat().st_size, subjects)


def upload(benchmark: Benchmark, data: torch.Tensor) -> None:
    dataset = library.Dataset.of_rows(data.data_ptr(), data.nbytes, 1)
    dataset.register()
    array, pinned, to = dataset.array("data"), data.pin_memory(), torch.empty_like(data, device=GPU)

    def ours() -> Callable[[], object]:
        library.copy(to.data_ptr(), library.CUDA, array, data.nbytes)
        return finished()

    def peer() -> Callable[[], object]:
        to.copy_(pinned, non_blocking=True)
        return finished()

    ours()
    require_equal(to[::4093].cpu(), data[::4093])
    subjects = {"tenshm, C": ours, "limit: pinned copy": peer}
    benchmark.add_throughputs("a whole dataset", data.nbytes, subjects, 9)
    dataset.close()


class Epoch:
    """Shuffled batches of a host array's rows, arriving one after another in one GPU buffer."""

    def __init__(self, rows: torch.Tensor, batch: int, scaled: bool) -> None:
        self._rows = rows
        self._scale = 1 / 255 if scaled else 1.0
        count = min(len(rows) // batch, 500)
        self._batches = torch.randperm(len(rows))[: count * batch].split(batch)
        self.size = count * batch * rows.shape[1]
        shape = (batch, rows.shape[1])
        self._pinned = [torch.empty(shape, dtype=torch.uint8).pin_memory() for _ in range(2)]
        self._bytes = torch.empty(shape, dtype=torch.uint8, device=GPU)
        self.result = torch.empty(shape, device=GPU) if scaled else self._bytes

    def by_tenshm(self, dataset: library.Dataset) -> Callable[[], object]:
        array = dataset.array("data")
        dtype = library.U8 if self.result is self._bytes else library.F32
        to = library.Array(dtype=dtype, data=self.result.data_ptr(), device=library.CUDA)
        for indices in self._batches:
            dataset.gather(array, indices.data_ptr(), indices.numel(), to, self._scale)
        return finished()

    def _convert(self) -> None:
        if self.result is not self._bytes:
            torch.mul(self._bytes, self._scale, out=self.result)

    def by_torch(self) -> Callable[[], object]:
        for indices in self._batches:
            torch.index_select(self._rows, 0, indices, out=self._pinned[0])
            self._bytes.copy_(self._pinned[0])
            self._convert()
        return finished()

    def by_tuned_torch(self) -> Callable[[], object]:
        """Fill one buffer while the other is copied. Moving 8-byte words suits torch's threads."""
        rows = self._rows.view(torch.int64)
        words = [buffer.view(torch.int64) for buffer in self._pinned]
        copied = [torch.cuda.Event() for _ in words]
        for step, indices in enumerate(self._batches):
            turn = step % 2
            copied[turn].synchronize()
            torch.index_select(rows, 0, indices, out=words[turn])
            self._bytes.copy_(self._pinned[turn], non_blocking=True)
            copied[turn].record()
            self._convert()
        return finished()


def gather(benchmark: Benchmark, data: torch.Tensor, row_bytes: int, sizes: list[int]) -> None:
    rows = data[: len(data) // row_bytes * row_bytes].view(-1, row_bytes)
    dataset = library.Dataset.of_rows(rows.data_ptr(), len(rows), row_bytes)
    for batch, scaled in [*((size, False) for size in sizes), (256, True)]:
        epoch = Epoch(rows, batch, scaled)
        epoch.by_tenshm(dataset)
        ours = epoch.result.clone()
        for peer in epoch.by_torch, epoch.by_tuned_torch:
            epoch.result.zero_()
            peer()
            require_equal(ours, epoch.result)
        subjects: dict[str, TimedWork] = {
            "tenshm, C": partial(epoch.by_tenshm, dataset),
            "index_select": epoch.by_torch,
            "index_select, tuned": epoch.by_tuned_torch,
        }
        scenario = f"{batch} rows of {row_bytes} B{' to F32' if scaled else ''}"
        benchmark.add_throughputs(scenario, epoch.size, subjects)
    dataset.close()


def measure(benchmark: Benchmark, scratch: Path) -> None:
    pixels, path = loading.make_pixels(2 * GIB), scratch / "model.safetensors"
    layers = pixels.view("f2").reshape(64, 4096, 4096)
    safetensors.numpy.save_file({f"{i}.weight": x for i, x in enumerate(layers)}, path)
    load_model(benchmark, path)
    data = torch.from_numpy(pixels[:GIB])
    upload(benchmark, data)
    gather(benchmark, data, 784, [64, 256, 4096])
    gather(benchmark, data, 3 * 224 * 224, [32, 256])
