"""TorchRL's InferenceServer, on the one transport that batches straight from shared slots.

Its best form here: CUDA graphs, answers that are lent and not copied, no statistics, and the best
of several numbers of servers, smallest batches and ways to wait.
"""

import contextlib
import functools
import itertools
import multiprocessing
import os
from collections.abc import Generator
from typing import Any, NamedTuple
from unittest import mock

import torch
from harness.workers import Workers

from serving.models.cases import as_tuple
from serving.models.crowd import Crowd, Figures, Loop, Run, in_turns

# For each number of servers, a transport for each. Workers are dealt to them in turn.
Transports = dict[int, list[Any]]


class Setting(NamedTuple):
    servers: int
    full_batches: bool
    polling: bool


def _serve(
    run: Run, keys: list[str], transports: Transports, rank: int
) -> Generator[None, Setting, None]:
    from tensordict import TensorDict
    from tensordict.nn import TensorDictModule
    from torchrl.modules.inference_server import InferenceServer

    torch.set_num_threads(1)
    on_gpu = run.device == "cuda"

    @functools.cache
    def create(servers: int) -> Any:
        slots = run.case.workers // servers
        return InferenceServer(
            TensorDictModule(run.case.build(), in_keys=["x"], out_keys=keys),
            transports[servers][rank],
            request_spec=TensorDict(x=torch.zeros(run.case.inputs[0][0])),
            policy_device="cuda:0" if on_gpu else "cpu",
            max_batch_size=slots,
            static_batch_size=slots if on_gpu else None,
            timeout=0.002,
            collect_stats=False,
            policy_version_key=None,
        )

    torch.zeros(1, device=run.device)  # The servers start CUDA together, and not one by one.
    running = None
    while True:
        setting = yield
        if running:
            running.shutdown()
        running = create(setting.servers) if rank < setting.servers else None
        if running:
            running.min_batch_size = running.max_batch_size if setting.full_batches else 1
            running.start()


def _poll(client: Any, request: Any) -> Any:
    """Polling spares the server from waking each caller in turn."""
    future = client.submit(request)
    while not future.done():
        os.sched_yield()
    return future.result()


def _start_callers(
    run: Run, outputs: dict[str, Any], counts: list[int]
) -> tuple[Transports, Crowd]:
    from tensordict import TensorDict
    from torchrl.modules.inference_server import ProcessSlotTransport

    case = run.case
    specs = TensorDict(x=torch.zeros(case.inputs[0][0])), TensorDict(outputs)
    create = functools.partial(ProcessSlotTransport, *specs, copy_result=False)
    transports = {n: [create(num_slots=case.workers // n) for _ in range(n)] for n in counts}
    clients = {n: [transports[n][x % n].client() for x in range(case.workers)] for n in counts}

    def connect(rank: int, setting: Setting) -> Loop:
        client, requests = clients[setting.servers][rank], case.requests(rank)
        call = functools.partial(_poll, client) if setting.polling else client
        messages = [TensorDict(x=torch.from_numpy(row)) for (row,) in requests]
        return in_turns(requests, [functools.partial(call, message) for message in messages])

    return transports, Crowd(run, connect, lambda answer: [answer[key] for key in outputs])


def measure(run: Run) -> Figures:
    batches = as_tuple(run.case.build()(torch.zeros(1, *run.case.inputs[0][0])))
    outputs = {f"y{index}": batch[0] for index, batch in enumerate(batches)}
    counts = [1, 4] if run.device == "cuda" else [1]
    with mock.patch.dict(os.environ, CUDA_VISIBLE_DEVICES=""):  # Only servers may start CUDA.
        transports, crowd = _start_callers(run, outputs, counts)
    serve = functools.partial(_serve, run, list(outputs), transports)
    servers = Workers(max(counts), serve, multiprocessing.get_context("spawn"))
    with contextlib.closing(servers), contextlib.closing(crowd):
        servers.step()
        choices = itertools.product(counts, (False, True), (False, True))
        best = crowd.best_of(list(itertools.starmap(Setting, choices)), servers.step)
        figures = crowd.measure(best)
    crowd.check()
    return [*figures, ("servers", best.servers, "processes")]
