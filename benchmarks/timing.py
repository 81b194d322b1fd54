"""Times a GPU call with its weights out of cache: a CUDA graph that cycles through copies of them."""

import functools
import statistics
from collections.abc import Callable, Sequence
from typing import Any

import torch

LEAST_CALLS = 16
MOST_COPIES = 256
MOST_REPLAYS = 100
_SHORTER = 10  # the plain kernel alone needs a smaller budget


def copies_for(weight_bytes: int) -> int:
    """Enough to exceed the last-level cache: 50 MB on an H100, 256 MB on an MI355X."""
    cycle = 640e6 if torch.version.hip else 160e6
    return int(min(max(-(-cycle // weight_bytes), 2), MOST_COPIES))


@functools.cache
def _stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()


def after_plain_kernel(calls: Sequence[Callable[[], Any]], x: torch.Tensor, budget_ms: float = 200) -> float:
    """As in a model, a torch kernel writes x before each call, so no call overlaps another. Its time is left out."""
    write = functools.partial(torch.mul, x.clone(), 1, out=x)
    both = microseconds([lambda call=call: (write(), call()) for call in calls], budget_ms)  # type: ignore[misc]
    return both - microseconds([write] * len(calls), budget_ms / _SHORTER)


def microseconds(calls: Sequence[Callable[[], Any]], budget_ms: float = 200) -> float:
    """The median over the graph's replays, per call. `calls` has one entry for each copy of the weights."""
    sequence = list(calls) * -(-LEAST_CALLS // len(calls))
    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(_stream()):
        calls[0]()  # compiles, and makes whatever a library keeps for each stream
        graph.capture_begin()
        try:
            for call in sequence:
                call()
        finally:
            graph.capture_end()

        def replay(count: int) -> list[float]:
            events = [torch.cuda.Event(enable_timing=True) for _ in range(count + 1)]
            graph.replay()  # keeps the GPU busy while the host queues the timed ones
            events[0].record()
            for event in events[1:]:
                graph.replay()
                event.record()
            events[-1].synchronize()
            return [start.elapsed_time(end) for start, end in zip(events, events[1:], strict=False)]

        count = min(max(int(budget_ms / replay(1)[0]), 3), MOST_REPLAYS)
        return statistics.median(replay(count)) * 1e3 / len(sequence)
