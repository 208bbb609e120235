"""Eight processes with contexts of their own run one model of 1 GiB."""

from collections.abc import Generator
from typing import Any

import torch
from harness.machine import gpu_mib
from harness.workers import Workers

import tenshm.torch
from pytorch import report

WORKERS, LAYERS, WIDTH = 8, 16, 4096
SCENARIO = f"{WORKERS} processes, a 1 GiB model"


def build(device: str) -> torch.nn.Module:
    layers = (torch.nn.Linear(WIDTH, WIDTH, bias=False, device=device) for _ in range(LAYERS))
    return torch.nn.Sequential(*layers)


def work(rank: int) -> Generator[Any, Any, None]:
    torch.set_grad_enabled(False)
    x = torch.ones(1, WIDTH, device="cuda")
    torch.nn.Linear(WIDTH, 8, bias=False, device="cuda")(x)
    yield
    if rank == 0:
        weights = tenshm.Weights.create("model", build("cuda").state_dict())
        torch.cuda.empty_cache()
    weights = tenshm.Weights.open("model", timeout=60)
    bound = tenshm.torch.bind(build("meta"), weights)
    yield bound(x).sum().item()
    own = build("cuda")
    own.load_state_dict(bound.state_dict())
    yield own(x).sum().item()


def main() -> None:
    workers = Workers(WORKERS, work)
    workers.step()
    outputs = set()
    for form in "tenshm", "a process each":
        before = gpu_mib()
        outputs.update(workers.step())
        report.add(SCENARIO, form, "GPU memory", gpu_mib() - before, "MiB")
    assert len(outputs) == 1
    workers.close()


if __name__ == "__main__":
    main()
