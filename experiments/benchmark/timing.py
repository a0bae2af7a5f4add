"""Times work that is queued on a GPU."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any


def replay_seconds(replay: Callable[[], Any], wait: Callable[[Any], Any]) -> float:
    """By the host's clock: the median of 3 queues of replays, each about 0.1 s long."""

    def queued(replays: int) -> float:
        start = time.perf_counter()
        for _ in range(replays - 1):
            replay()
        wait(replay())
        return (time.perf_counter() - start) / replays

    queued(2)  # Compiles, and warms up.
    replays = max(2, round(0.1 / queued(2)))
    return statistics.median(queued(replays) for _ in range(3))


def graph_seconds(layers: Sequence[Callable[[], Any]]) -> float:
    """For each of PyTorch's `layers`, replayed as one CUDA graph."""
    import torch

    layers[0]()
    graph, outputs = torch.cuda.CUDAGraph(), []
    with torch.cuda.graph(graph):
        outputs.extend(layer() for layer in layers)
    return replay_seconds(graph.replay, lambda _: torch.cuda.synchronize()) / len(layers)
