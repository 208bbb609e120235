"""A cgroup that limits the CPU time of its processes, as a container's does."""

import contextlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path

ROOT = Path("/sys/fs/cgroup")
PERIOD_MICROSECONDS = 100_000  # The kernel's default.


def _parent_and_quota_file() -> tuple[Path, str]:
    """This process's cgroup for the CPU, in version 1 if that has the controller, or else in 2."""
    lines = Path("/proc/self/cgroup").read_text().splitlines()
    paths = {
        controller: path.lstrip("/")
        for _, controllers, path in (line.split(":", 2) for line in lines)
        for controller in controllers.split(",")
    }
    if "cpu" in paths:
        return ROOT / "cpu" / paths["cpu"], "cpu.cfs_quota_us"
    return ROOT / paths.get("", ""), "cpu.max"


@contextlib.contextmanager
def limited_to(cores: float) -> Iterator[Callable[[], object]]:
    """Make a group beneath this process's own, or raise OSError if that is not allowed.

    It gives a function by which a process joins. All that did must end before the block does.
    """
    parent, quota_file = _parent_and_quota_file()
    group = parent / f"tenshm-bench-{os.getpid()}"
    group.mkdir()
    try:
        (group / quota_file).write_text(str(round(cores * PERIOD_MICROSECONDS)))
        yield lambda: (group / "cgroup.procs").write_text(str(os.getpid()))
    finally:
        group.rmdir()
