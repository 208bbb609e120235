"""Running a network as a CUDA graph, for the subjects that leave that to their user."""

from collections.abc import Callable

import torch

WARM_UP_STEPS = 3


class Graph:
    """Replays `step`. On the CPU it only calls it."""

    def __init__(self, step: Callable[[], object], device: str) -> None:
        self._step = step  # The graph has only the addresses of the tensors that this holds.
        self.launch: Callable[[], object] = step
        self.wait: Callable[[], object] = lambda: None
        if device == "cuda":
            torch.cuda.synchronize()
            with torch.cuda.stream(stream := torch.cuda.Stream()):
                for _ in range(WARM_UP_STEPS):
                    step()
            torch.cuda.synchronize()
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
                step()
            self.launch, self.wait = graph.replay, torch.cuda.current_stream().synchronize
