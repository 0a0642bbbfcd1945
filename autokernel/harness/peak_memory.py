"""The most memory that one call takes from PyTorch's allocator, its results included."""

import itertools
from collections.abc import Callable

import torch
from torch.autograd.profiler import profile

from autokernel.runtime import memory


def peak_bytes(call: Callable[[], object], device: torch.device) -> int:
    """`call` must be warm: inputs, weights and prepared weights are there before it, and do not count."""
    memory.idle_scratch.clear()  # pooled scratch would hide from the count
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        call()
        return torch.cuda.max_memory_allocated(device) - before
    with profile(profile_memory=True) as trace:
        call()
    assert trace.kineto_results is not None
    events = [event for event in trace.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate((event.nbytes() for event in events), initial=0))
