"""What this machine has, and how much of it is in use."""

import collections
import contextlib
import os
import platform
import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import harness

SAFE_SHARE_OF_MEMORY = 0.8


def cores() -> int:
    return len(os.sched_getaffinity(0))


def gpu() -> str | None:
    """The first GPU, which is the one that the benchmarks use. Asking starts no CUDA."""
    if not shutil.which("nvidia-smi"):
        return None
    query = ["nvidia-smi", "--id=0", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    done = subprocess.run(query, capture_output=True, text=True)
    return None if done.returncode else done.stdout.strip().replace(", ", " with driver ")


def describe() -> str:
    model = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / harness.GIB
    return (
        f"{cores()} cores of {model[1] if model else platform.machine()}, {memory:.0f} GiB of RAM, "
        f"{gpu() or 'no GPU'}, Linux {platform.release().partition('-')[0]}"
    )


def memory_budget() -> int:
    """The bytes that a case may take, given the machine's free memory and the container's limit."""
    lines = Path("/proc/meminfo").read_text().splitlines()
    free = next(int(line.split()[1]) * 1024 for line in lines if line.startswith("MemAvailable:"))
    limit = Path("/sys/fs/cgroup/memory.max")
    if limit.exists() and (text := limit.read_text().strip()) != "max":
        free = min(free, int(text))
    return int(SAFE_SHARE_OF_MEMORY * free)


def query_gpu(field: str) -> float:
    """Ask nvidia-smi for `field`, and give the sum of its values, in MiB."""
    query = ["nvidia-smi", "--id=0", f"--query-{field}", "--format=csv,noheader,nounits"]
    return sum(map(float, subprocess.check_output(query).split()))


def gpu_mib() -> float:
    """The GPU memory that all processes are using."""
    return query_gpu("gpu=memory.used")


def process_tree() -> list[int]:
    """This process, and all that it has started."""
    children = collections.defaultdict(list)
    for status in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            parent = int(status.read_text().rpartition(") ")[2].split()[1])
            children[parent].append(int(status.parent.name))
    pids = [os.getpid()]
    for pid in pids:
        pids += children[pid]
    return pids


def host_mib() -> float:
    """The PSS of this process and all of its descendants."""
    with ThreadPoolExecutor() as threads:
        return sum(threads.map(harness.pss, process_tree())) / harness.MIB
