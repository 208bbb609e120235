"""resnet18 for 32 workers, each sending one image from the CPU and waiting for its logits."""

import copy
import sys
from collections.abc import Callable, Generator
from typing import Any

import harness
import timm
import torch
from harness.machine import gpu_mib, host_mib
from harness.workers import Workers

import tenshm.torch
from pytorch import SECONDS, report

WORKERS = 32
SCENARIO = f"resnet18, {WORKERS} workers"

torch.set_num_threads(1)
torch.set_grad_enabled(False)
MODEL = timm.create_model("resnet18").eval()
IMAGES = torch.randn(WORKERS, 3, 224, 224)

Call = Callable[[torch.Tensor], torch.Tensor]


def own_context() -> dict[str, Call]:
    model = copy.deepcopy(MODEL).cuda()
    image = torch.empty(1, 3, 224, 224, device="cuda")
    model(image)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        logits = model(image)

    def replay(x: torch.Tensor) -> torch.Tensor:
        image.copy_(x)
        graph.replay()
        return logits.cpu()[0]

    return {
        "a process each": lambda x: model(x[None].cuda()).cpu()[0],
        "a process and a graph each": replay,
    }


def work(rank: int) -> Generator[Any, Any, None]:
    if sys.argv[1] == "tenshm":
        calls: dict[str, Call] = {"tenshm": tenshm.SharedModel.open("resnet", timeout=60)}
    else:
        calls = own_context()
    image = IMAGES[rank].clone()
    form, start = yield [form for form, call in calls.items() if call(image) is not None]
    while True:
        count = 0
        while (now := harness.now()) < start + SECONDS:
            logits = calls[form](image)
            count += now >= start
        form, start = yield count, logits.numpy()


def main() -> None:
    idle, workers = gpu_mib(), Workers(WORKERS, work)
    if sys.argv[1] == "tenshm":
        tenshm.torch.share(MODEL, example=IMAGES[0], name="resnet", device="cuda")
    forms = workers.step()[0]
    for form in forms:
        counts, logits = zip(*workers.step((form, harness.now() + 0.3)), strict=True)
        expected = MODEL(IMAGES[-2:])
        torch.testing.assert_close(torch.tensor(logits[-1]), expected[-1], atol=1e-2, rtol=1e-2)
        report.add(SCENARIO, form, "throughput", sum(counts) / SECONDS, "images/s")
    report.add(SCENARIO, forms[0], "GPU memory", gpu_mib() - idle, "MiB")
    report.add(SCENARIO, forms[0], "host PSS", host_mib(), "MiB")
    workers.close()


if __name__ == "__main__":
    main()
