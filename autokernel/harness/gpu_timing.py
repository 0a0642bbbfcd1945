"""The part of the timer that needs a GPU: events, graph replay and the L2 cache."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._C import _CudaEventBase as Event  # what torch.cuda.Event wraps; its methods cannot be replaced
from torch.cuda import current_stream, synchronize


def drained_seconds(run: Callable[[], object]) -> float:
    """From an idle device to an idle device, so launches and work on other streams count."""
    start, end, stream = Event(enable_timing=True), Event(enable_timing=True), current_stream()
    synchronize()
    start.record(stream)
    run()
    synchronize()
    end.record(stream)
    end.synchronize()
    return start.elapsed_time(end) / 1e3


def replay_seconds(replay: Callable[[], object]) -> float:
    """A graph has joined all its streams. The device idles first, so that the host gets ahead of it."""
    start, end, stream = Event(enable_timing=True), Event(enable_timing=True), current_stream()
    torch.cuda._sleep(200_000)  # cycles
    start.record(stream)
    replay()
    end.record(stream)
    synchronize()
    return start.elapsed_time(end) / 1e3


def captured(run: Callable[[], Any]) -> Callable[[], Any] | None:
    """A call that replays what the warm call `run` launches, or None if that waits for the device."""
    graph, home, side = torch.cuda.CUDAGraph(), current_stream(), _capture_stream(torch.cuda.current_device())
    synchronize()
    try:
        with torch.cuda.stream(side):
            run()  # libraries set up a workspace per stream
            # A capture that fails can leave the allocator unusable, so look for the usual cause first.
            torch.cuda.set_sync_debug_mode("error")
            try:
                run()
            finally:
                torch.cuda.set_sync_debug_mode("default")
        with torch.cuda.graph(graph, stream=side):
            result = run()
    except RuntimeError:
        return None
    finally:
        torch.cuda.set_stream(home)
        synchronize()

    def replay() -> Any:
        graph.replay()
        return result

    return replay


@functools.cache
def _capture_stream(index: int) -> Any:
    return torch.cuda.Stream(index)


def l2_bytes(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).L2_cache_size


def l2_flusher(device: torch.device) -> Callable[[], object]:
    """Reads other data. Writing would leave dirty lines for the timed kernel to write back."""
    return torch.zeros(l2_bytes(device), dtype=torch.float32, device=device).amax
