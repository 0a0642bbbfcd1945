"""Values and memory layouts for a problem's tensors, always within what the problem allows."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from autokernel.capture.tensors import fits_bfloat16
from autokernel.runtime.memory import span

Distribution = Callable[[Sequence[int], torch.Generator], torch.Tensor]
Layout = Callable[[torch.Tensor], torch.Tensor]
_TELLING_COUNT = 4  # fewer integers are distinct or sorted by chance


@dataclass(frozen=True)
class Example:
    """A tensor that the reference is known to accept."""

    tensor: torch.Tensor
    valid_range: tuple[int, int] | None = None
    is_mask: bool = False

    def draw(
        self, shape: Sequence[int], distribution: Distribution | None, random: torch.Generator
    ) -> torch.Tensor:
        """Only ordinary floats follow `distribution`. Without one, they resemble the example."""
        example = self.tensor
        if example.numel() == 0 or 0 in shape:
            return example.new_zeros(shape)
        if example.dtype == torch.bool or self.is_mask:
            values = self._mask(shape, random)
        elif self.valid_range:
            values = torch.randint(self.valid_range[0], self.valid_range[1] + 1, shape, generator=random)
        elif not example.is_floating_point():
            values = self._integers(shape, random)
        elif distribution:
            values = distribution(shape, random)
        else:
            values = self._resample(shape, random) * (1 - torch.rand(shape, generator=random) / 4)
        values = values.to(example.dtype)
        if values.shape == example.shape:
            return with_strides(values, example.stride())
        return torch.empty_permuted(shape, example.dim_order(), dtype=example.dtype).copy_(values)

    def as_other_weight(self, random: torch.Generator) -> torch.Tensor:
        """Signs stay, so that a variance stays one. No ones or zeros are left for a kernel to ignore."""
        weight = self.tensor
        if self.is_mask or not weight.is_floating_point():
            return weight
        factors = torch.rand(weight.shape, generator=random).add_(0.5)
        other = factors.mul_(weight if weight.any() else 0.25).to(weight.dtype)
        if fits_bfloat16(weight):  # a kernel may have a path for such values, and needs one for the others
            for half in (other[: len(other) // 2], other[:, : other.shape[1] // 2]):
                half.copy_(half.bfloat16())
        return other

    def _resample(self, shape: Sequence[int], random: torch.Generator) -> torch.Tensor:
        return self.tensor.take(torch.randint(self.tensor.numel(), shape, generator=random))

    def _integers(self, shape: Sequence[int], random: torch.Generator) -> torch.Tensor:
        """The example's values. Distinct ones, as a scatter needs, stay so; and offsets stay in order."""
        values, count = self.tensor.flatten(), math.prod(shape)
        if values.is_complex() or (len(values) < _TELLING_COUNT and values[0] != 0):
            return self._resample(shape, random)
        if count <= len(values) == len(values.unique()):
            drawn = values[torch.randperm(len(values), generator=random)[:count]]
        else:
            drawn = self._resample([count], random)
        if (values[1:] >= values[:-1]).all():
            drawn = drawn.sort().values
            drawn[-1], drawn[0] = values[-1], values[0]
        return drawn.reshape(shape)

    def _mask(self, shape: Sequence[int], random: torch.Generator) -> torch.Tensor:
        values = self._resample(shape, random)
        # A mask that hid nothing in the example must hide something here, or a kernel could ignore it.
        flipped = torch.rand(shape, generator=random) < 0.25
        if not self.tensor.is_floating_point():
            values = torch.where(flipped, values == 0, values)
        elif not self.tensor.any():
            values.masked_fill_(flipped, torch.finfo(values.dtype).min)
        if values.dim():
            # The first position of a causal or padding mask is open. No row gets masked out entirely.
            values[..., 0] = self.tensor.flatten()[0]
        return values


def with_whole_rows(mask: torch.Tensor) -> torch.Tensor:
    """The first row is all false, and the last all true, if there are two."""
    rows = mask.reshape(-1, mask.shape[-1]).clone()
    rows[-1], rows[0] = 1, 0
    return rows.reshape(mask.shape)


def signed(shape: Sequence[int], random: torch.Generator) -> torch.Tensor:
    return torch.randn(shape, generator=random)


def negative(shape: Sequence[int], random: torch.Generator) -> torch.Tensor:
    return -signed(shape, random).abs() - 0.25


def zeros(shape: Sequence[int], random: torch.Generator) -> torch.Tensor:
    return torch.zeros(shape)


def _outliers(shape: Sequence[int], random: torch.Generator) -> torch.Tensor:
    return signed(shape, random) * torch.where(torch.rand(shape, generator=random) < 0.01, 100, 1)


def _constant_rows(shape: Sequence[int], random: torch.Generator) -> torch.Tensor:
    # Quarters add up exactly. Other constants round the same way at every step of a long sum.
    return (torch.randint(-8, 9, (*shape[:-1], 1), generator=random) / 4).expand(*shape or [1]).reshape(shape)


def _skewed(shape: Sequence[int], random: torch.Generator) -> torch.Tensor:
    return signed(shape, random).exp_().sub_(0.5)


def _uneven_rows(shape: Sequence[int], random: torch.Generator) -> torch.Tensor:
    """A statistic that is shared between rows, or taken from the wrong one, shows here."""
    offsets = 60 * signed((*shape[:-1], 1)[: len(shape)], random)
    return signed(shape, random) + offsets


# By the case's name: its title and its values.
STRESSES: dict[str, tuple[str, Distribution]] = {
    "signed": ("signed values", signed),
    # Here activations bend and a softmax has a few rivals. At 100 both are saturated.
    "moderate": ("moderate values (about 6)", lambda shape, random: signed(shape, random) * 6),
    "large": ("large values (about 100)", lambda shape, random: signed(shape, random) * 100),
    "tiny": ("tiny values (about 1e-4)", lambda shape, random: signed(shape, random) * 1e-4),
    "shifted": ("values shifted by 100", lambda shape, random: signed(shape, random) + 100),
    "uneven": ("rows shifted by different amounts", _uneven_rows),
    "skewed": ("skewed values (log-normal)", _skewed),
    "outliers": ("1% outliers (about 100)", _outliers),
    "constant": ("constant rows", _constant_rows),
}


def with_strides(values: torch.Tensor, strides: Sequence[int], offset: int = 0) -> torch.Tensor:
    """A view of new memory. What lies between its elements is NaN, or zero for integers."""
    if values.numel() == 0:
        return values
    memory = values.new_full(
        (offset + span(values.shape, strides),), torch.nan if values.is_floating_point() else 0
    )
    view = memory.as_strided(values.shape, strides, offset)
    unrepeated = tuple(slice(None) if stride else slice(1) for stride in strides)
    view[unrepeated] = values[unrepeated]
    return view


def _row_major(shape: Sequence[int]) -> tuple[int, ...]:
    return torch.empty(shape, device="meta").stride()


def _padded(values: torch.Tensor) -> torch.Tensor:
    return with_strides(
        values, _row_major([size + 3 * (axis == values.dim() - 1) for axis, size in enumerate(values.shape)])
    )


def expanded(values: torch.Tensor) -> torch.Tensor:
    """The first slice along the first long axis, repeated by a stride of 0."""
    axis = next((axis for axis, size in enumerate(values.shape) if size > 1), None)
    if axis is None or not values.is_floating_point():  # repeated indices would be another problem
        return values
    return values.narrow(axis, 0, 1).clone(memory_format=torch.contiguous_format).expand(values.shape)


LAYOUTS: dict[str, Layout] = {
    "transposed": lambda values: with_strides(values, _row_major(values.shape[::-1])[::-1]),
    "every second element": lambda values: with_strides(values, [2 * s for s in _row_major(values.shape)]),
    "a slice of wider rows": _padded,
    "misaligned": lambda values: with_strides(values, _row_major(values.shape), offset=1),
}
