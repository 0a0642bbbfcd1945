"""The calls into CUDA graphs. All graphs of one GPU share their memory, so they take turns."""

import contextlib
import functools
import gc
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch


class Recorder:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._lock = threading.Lock()
        self._side = torch.cuda.Stream(device)
        self._done = torch.cuda.Event()
        self._graphs: weakref.WeakSet[torch.cuda.CUDAGraph] = weakref.WeakSet()

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        """What is launched inside follows the previous turn's work, whichever thread and stream that had."""
        with self._lock:
            stream = torch.cuda.current_stream(self._device)
            self._done.wait(stream)
            try:
                yield
            finally:
                self._done.record(stream)

    def record(self, launch: Callable[[], Any]) -> tuple[Callable[[], None], Any, int]:
        """Runs nothing. Gives the replay, the results that each replay fills, and the bytes that it took."""
        graph, sibling = torch.cuda.CUDAGraph(), next(iter(self._graphs), None)
        pool = None if sibling is None else sibling.pool()
        home = torch.cuda.current_stream(self._device)
        inference, gradients, collecting = (
            torch.is_inference_mode_enabled(),
            torch.is_grad_enabled(),
            gc.isenabled(),
        )
        # cuBLAS must take its workspace from the graph's memory: torch.compile frees any other one.
        torch._C._cuda_clearCublasWorkspaces()
        gc.disable()  # freeing another graph would end the recording
        try:
            with (
                torch.inference_mode(False),  # the random generator's state is shared with later graphs
                torch.cuda.graph(graph, pool, self._side, capture_error_mode="thread_local"),
                torch.inference_mode(inference),
                torch.set_grad_enabled(gradients),
            ):
                before = torch.cuda.memory_reserved(self._device)
                results = launch()
                taken = torch.cuda.memory_reserved(self._device) - before
        finally:
            if collecting:
                gc.enable()
            torch.cuda.set_stream(home)  # a recording that fails leaves its own
            torch._C._cuda_clearCublasWorkspaces()
        self._graphs.add(graph)
        return graph.replay, results, taken


_making = threading.Lock()
_recorders = functools.cache(Recorder)


def recorder_of(device: torch.device) -> Recorder:
    with _making:
        return _recorders(device)
