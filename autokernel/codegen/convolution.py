"""The loop nest of a convolution on a CPU, which keeps its geometry so that the printer can pick a method."""

from dataclasses import dataclass

from autokernel.codegen.expr import Expr
from autokernel.codegen.kernels import Contraction, Nest

_MIN_LINE = 8  # pixels
_MAX_WINDOW = 2048  # elements that are summed in one chain, and whose weights stay in the cache


def suits_lines(width: int, window: int) -> bool:
    """Whether a convolution can gain by running line by line, and not as a blocked product."""
    return width >= _MIN_LINE and window <= _MAX_WINDOW


@dataclass(frozen=True)
class Axis:
    """How a window slides along one axis of an image."""

    size: int = 1
    window: int = 1
    stride: int = 1
    padding: int = 0
    dilation: int = 1
    trailing: int = 0  # the zeros after the pixels, where `padding` counts those before

    @property
    def padded_size(self) -> int:
        return self.padding + self.size + self.trailing

    @property
    def results(self) -> int:
        return (self.padded_size - self.dilation * (self.window - 1) - 1) // self.stride + 1


@dataclass(frozen=True, kw_only=True)
class Convolution(Contraction):
    """A Contraction whose batches are groups, and whose rows are the pixels of the results.

    `left` loads the unpadded input at (image, channel, y, x), in any layout; `segment` and `depth` are 1.
    The depth of `right` counts taps and then channels. If `depthwise`, a column reads its own channel only.
    """

    image: Expr
    channel: Expr
    y: Expr
    x: Expr
    down: Axis
    across: Axis
    depthwise: bool

    @property
    def nests(self) -> list[Nest]:
        return [*super().nests, (self.left.args[0], ((self.image, self.y, self.x, self.channel),))]

    @property
    def taps(self) -> int:
        return self.down.window * self.across.window

    @property
    def channels(self) -> int:
        """Those that one result reads."""
        return self.right.shape[1] // self.taps
