"""Loading, saving, attaching and feeding the GPU, each beside its peers."""

import argparse
import signal
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from harness.benchmark import TENSHM, Benchmark, run

from files import attaching, loading, saving, to_gpu

PARTS: dict[str, Callable[[Benchmark, Path], None]] = {
    "npy": loading.npy,
    "other-forms": loading.other_forms,
    "lz4": loading.lz4,
    "folders": loading.folders,
    "save": saving.measure,
    "attach": attaching.measure,
    "gpu": to_gpu.measure,
    "tenfold": loading.tenfold,
}
# A GPU's host also runs the parts that gain from its many cores and large memory.
GPU_PARTS = ["npy", "gpu", "lz4", "tenfold"]
CPU_PARTS = [part for part in PARTS if part != "gpu"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", action="append", choices=PARTS, help="run this part")
    benchmark = Benchmark("files", parser)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that its files are removed.
    for part in benchmark.options.only or (GPU_PARTS if benchmark.on_gpu else CPU_PARTS):
        with benchmark.part(part), tempfile.TemporaryDirectory(dir="/var/tmp") as scratch:
            try:
                PARTS[part](benchmark, Path(scratch))
            finally:
                run(TENSHM, "rm", "--force", loading.NAME, saving.NAME)
    return benchmark.failed


if __name__ == "__main__":
    sys.exit(main())
