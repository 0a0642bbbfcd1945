"""Notices changed weights. Samples catch writes that leave no version, as those through `.data`."""

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch

from . import memory, native

Launched = TypeVar("Launched")

_SAMPLES_PER_WEIGHT = 8
_version_of = operator.attrgetter("_version")
_epoch = 0


def refresh_weights() -> None:
    """Makes every program prepare its weights again at its next call."""
    global _epoch
    _epoch += 1


def epoch() -> int:
    return _epoch


class Watch:
    """Of the weights on a GPU, only the `packed` ones are sampled: the others are read where they lie."""

    def __init__(self, weights: Sequence[torch.Tensor], packed: Sequence[torch.Tensor]) -> None:
        self._has_version = [not weight.is_inference() for weight in weights]
        self._samples = native.table([number for weight in weights for number in _sample_spans(weight)])
        self._marks, self._checksum = self._read_marks(weights), self._read_samples()
        self.gpu_samples = DeviceSamples([weight for weight in packed if weight.is_cuda])

    def unchanged(self, weights: Sequence[torch.Tensor]) -> bool:
        """As far as the host can tell."""
        # Addresses first: the samples of a weight that has moved may lie in freed memory.
        return self._read_marks(weights) == self._marks and self._read_samples() == self._checksum

    def _read_marks(self, weights: Sequence[torch.Tensor]) -> tuple[int, list[int], list[int]]:
        versions = map(_version_of, itertools.compress(weights, self._has_version))
        return _epoch, list(map(torch.Tensor.data_ptr, weights)), list(versions)

    def _read_samples(self) -> int:
        return native.checksum(self._samples) if self._samples else 0


class DeviceSamples:
    """A few bytes from the middle of each weight, which one launch gathers."""

    def __init__(self, weights: Sequence[torch.Tensor]) -> None:
        blocks = [memory.block(weight.detach()).view(torch.uint8) for weight in weights if weight.numel()]
        self._runs = [block[len(block) // 2 :][: 8 * _SAMPLES_PER_WEIGHT] for block in blocks]
        self._seen = self._read()

    def unchanged(self) -> bool:
        """Waits for the device."""
        return self._seen is None or torch.equal(self._seen, self._read())  # type: ignore[arg-type]

    def beside(self, launch: Callable[[], Launched]) -> Launched | None:
        """Samples on another stream while what `launch` starts is running. None if a weight had changed."""
        if self._seen is None:
            return launch()
        earlier_work = torch.cuda.Event()
        earlier_work.record()
        launched = launch()
        with torch.cuda.stream(_side_stream(self._runs[0].device)):
            earlier_work.wait()
            return launched if self.unchanged() else None

    def _read(self) -> torch.Tensor | None:
        return torch.cat(self._runs).cpu() if self._runs else None


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device, priority=-1)


def _sample_spans(weight: torch.Tensor) -> list[int]:
    """Address and length of a few places, spread by the golden ratio so that they share no row or column."""
    size = memory.span(weight.shape, weight.stride()) * weight.element_size()
    if not size or not weight.is_cpu:
        return []
    length = min(8, size)
    offsets = {
        int((sample * 0.618034 % 1) * (size // length)) * length for sample in range(_SAMPLES_PER_WEIGHT)
    }
    offsets.add(size - length)
    return [number for offset in sorted(offsets) for number in (weight.data_ptr() + offset, length)]
