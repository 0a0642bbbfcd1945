"""Steers the launches of Triton's interpreter: their time, their order and their addresses.

For workers only: it patches Triton.
"""

import contextlib
import math
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from autokernel.harness.protocol import Manner

_TELLING_S = 0.5  # of one launch, after which its end can be foreseen


class TooSlowError(BaseException):
    """Not an Exception, so that neither Triton nor a candidate's fallback catches it."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds


class _SampledError(BaseException):
    """Ends a launch whose sample has run."""


class Interpreter:
    def __init__(self) -> None:
        self.used_atomics, self.spent_s = False, 0.0
        self._spans: list[tuple[int, int, torch.Tensor]] | None = None
        self._writers: dict[int, np.ndarray] | None = None  # the program that wrote each element
        self._program = 0

    @contextlib.contextmanager
    def steer(self, manner: Manner) -> Iterator[None]:
        from triton.runtime.interpreter import GridExecutor, interpreter_builder

        real_launch, deadline = GridExecutor.__call__, time.monotonic() + manner.seconds
        self.spent_s = 0.0

        def launch(executor: Any, *args: Any, **options: Any) -> None:
            self._spans, self._writers = _spans_of([args, options]), {} if manner.order else None
            programs = self._programs(interpreter_builder, manner, deadline)
            start, profiler = time.thread_time(), sys.getprofile()
            sys.setprofile(None)  # it watches for compiled code, and would halve the speed
            try:
                with (
                    patch.object(interpreter_builder, "set_grid_idx", lambda *_: next(programs)),
                    torch._C._DisableTorchDispatch(),  # the interpreter's own copies are not the candidate's
                    contextlib.suppress(_SampledError),
                ):
                    real_launch(executor, *args, **options)
            finally:
                sys.setprofile(profiler)
                self.spent_s += time.thread_time() - start

        with contextlib.ExitStack() as stack:
            stack.enter_context(patch.object(GridExecutor, "__call__", launch))
            checks: dict[str, Callable[..., None]] = {
                "create_masked_load": lambda at, mask, *_: self._check(at, mask, "reads"),
                "create_masked_store": lambda at, _, mask, *__: self._check(at, mask, "writes"),
                "create_atomic_rmw": lambda _, at, __, mask, *___: self._check_atomic(at, mask),
                "create_atomic_cas": lambda at, *_: self._check_atomic(at, None),
                "create_int_to_ptr": lambda *_: setattr(self, "_spans", None),  # it may point anywhere
            }
            for name, before in checks.items():
                stack.enter_context(_preceded(interpreter_builder, name, before))
            yield

    def _programs(self, builder: Any, manner: Manner, deadline: float) -> Iterator[None]:
        """Each step selects the next program."""
        _, height, depth = builder.grid_dim
        total, start = math.prod(builder.grid_dim), time.monotonic()
        count = min(total, manner.programs or total)
        # A kernel with atomics may wait for the programs before it.
        reverse = manner.order < 0 and not self.used_atomics
        for done in range(count):
            now = time.monotonic()
            end = now + (now - start) / max(1, done) * (count - done)
            if now > deadline or (end > deadline and now - start > _TELLING_S):
                raise TooSlowError(end - deadline + manner.seconds)
            index = (count - 1 - done if reverse else done) * (total - 1) // max(1, count - 1)
            builder.grid_idx = index // (height * depth), index // depth % height, index % depth
            self._program = index + 1
            yield
        raise _SampledError

    def _check_atomic(self, pointers: Any, mask: Any) -> None:
        self.used_atomics = True
        self._check(pointers, mask, "writes")

    def _check(self, pointers: Any, mask: Any, verb: str) -> None:
        """A GPU faults on such an access, or spoils a neighbour, even if the result does not show it."""
        addresses = pointers.data
        if mask is not None:
            addresses, active = np.broadcast_arrays(addresses, mask.data)
            addresses = addresses[active.astype(bool, copy=False)]
        if not self._spans or not addresses.size:
            return
        low, high = int(addresses.min()), int(addresses.max())
        for start, end, tensor in self._spans:
            if start <= low and high < end:
                return self._check_order(addresses - start, start, tensor, verb)
        outside = np.ones(addresses.shape, bool)
        for start, end, _ in self._spans:
            outside &= (addresses < start) | (addresses >= end)
        if outside.any():
            address = int(addresses[outside].flat[0])
            start, end, near = min(self._spans, key=lambda s: min(abs(address - s[0]), abs(address - s[1])))
            where = f"{start - address} bytes before the start" if address < start else "past the end"
            raise IndexError(
                f"the kernel {verb} {int(outside.sum())} elements out of bounds, {where} of a tensor of "
                f"shape {list(near.shape)}. Check the mask"
            )

    def _check_order(self, offsets: np.ndarray, start: int, tensor: torch.Tensor, verb: str) -> None:
        """Here the programs of a launch take turns. On a GPU only atomics put them in any order."""
        if self._writers is None or self.used_atomics:
            return
        places = offsets // tensor.element_size()
        if verb == "writes":
            if start not in self._writers:
                size = tensor.untyped_storage().nbytes() // tensor.element_size() + 1
                self._writers[start] = np.zeros(size, np.int32)
            self._writers[start][places] = self._program
        elif start in self._writers:
            writers = self._writers[start][places]
            if count := int(np.count_nonzero((writers != 0) & (writers != self._program))):
                raise RuntimeError(
                    f"a program reads {count} elements of a tensor of shape {list(tensor.shape)} that "
                    "another program of the same launch writes. On a GPU that is a race"
                )


def _spans_of(arguments: Any) -> list[tuple[int, int, torch.Tensor]]:
    # Descriptors and reinterpreted tensors hold theirs as `base`.
    tensors = filter(torch.is_tensor, (getattr(leaf, "base", leaf) for leaf in tree_leaves(arguments)))
    storages = [(tensor.untyped_storage(), tensor) for tensor in tensors]
    return [(each.data_ptr(), each.data_ptr() + each.nbytes(), tensor) for each, tensor in storages]


def _preceded(
    owner: Any, name: str, before: Callable[..., None]
) -> contextlib.AbstractContextManager[object]:
    real = getattr(owner, name)

    def both(*args: Any, **options: Any) -> Any:
        before(*args)
        return real(*args, **options)

    return patch.object(owner, name, both)
