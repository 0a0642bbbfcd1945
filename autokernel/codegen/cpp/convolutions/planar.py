"""Prints a convolution between channels-first images onto planar.h."""

from autokernel.codegen import index
from autokernel.codegen.candidate import Printed
from autokernel.codegen.convolution import Convolution
from autokernel.codegen.cpp.convolutions.geometry import axis_types, declarations
from autokernel.codegen.cpp.schedule import round_up, vector_unit
from autokernel.codegen.cpp.step import Step, flat
from autokernel.codegen.expr import Expr, make, var, walk
from autokernel.codegen.kernels import Pack, loads, reads
from autokernel.codegen.rewrite import MAX_LANES, Lanes, substitution
from autokernel.codegen.size import ceil_div

PLANAR = "planar"
_MAX_DEPTH = 1200  # of a sum in one chain
_MAX_PIECE = 512
_MAX_TILE_COLUMNS = _MAX_TILE_VECTORS = 8
_BAND_FLOATS = 6 << 10  # stays in L1, unless so few lines would copy each other's too often
_MIN_BAND = 4


def can_be_planar(kernel: Convolution) -> bool:
    image, y, x = _pixel_variables(kernel)
    address = substitution({kernel.row: _row_of(image, y, x)})(kernel.address)
    return (
        kernel.across.stride == 1
        and kernel.right.shape[1] <= _MAX_DEPTH
        and index.stride_along(kernel.left.args[0], kernel.x) == 1
        and x.attr > 1
        and Lanes(x).stride(address) == 1
    )


def lanes_used(kernel: Convolution) -> float:
    width = kernel.across.results
    return width / round_up(width, vector_unit()[0])


class PlanarPrinter:
    def __init__(self, name: str, kernel: Convolution, sharing: str) -> None:
        self._name, self._kernel, self._sharing = name, kernel, sharing
        self._plan_name = f"{name.capitalize()}Plan"
        # A depthwise convolution has its channels as columns, and here as groups.
        counts = kernel.batch.attr, kernel.column.attr
        self._groups, self._columns = counts[::-1] if kernel.depthwise else counts
        registers = vector_unit()[1]
        most = min(_MAX_TILE_COLUMNS, registers // 4)
        self._tile_columns = ceil_div(self._columns, ceil_div(self._columns, most))
        self._tile_vectors = min(_MAX_TILE_VECTORS, (registers - 1) // (self._tile_columns + 1))

        down, across = kernel.down, kernel.across
        self._piece = round_up(ceil_div(across.results, ceil_div(across.results, _MAX_PIECE)), MAX_LANES)
        self._pitch = self._piece + round_up((across.window - 1) * across.dilation, MAX_LANES)
        fitting = max(_MIN_BAND, _BAND_FLOATS // (kernel.channels * self._pitch * down.stride))
        self._band = ceil_div(down.results, ceil_div(down.results, fitting))

    def weights(self, pack: Pack) -> Printed:
        step, kernel = Step(f"{self._name}_pack", reads(pack), pack.target), self._kernel
        constants = {"groups": self._groups, "channels": kernel.channels, "columns": self._columns}
        constants |= {"tile_columns": self._tile_columns, "tile_vectors": self._tile_vectors}
        constants |= {"band": self._band, "piece": self._piece, "pitch": self._pitch}
        step.declarations.append(
            declarations(["planar"], self._plan_name, constants, self._sharing, axis_types(kernel))
        )
        group, column = self._group_and_column(pack.batch, pack.column)
        variables = {group: "group", pack.depth: "k", column: "column"}
        step.define("value", variables, lambda: f"return {step.emitter.value(pack.body)};")
        floats = self._groups * pack.depth.attr * round_up(self._columns, self._tile_columns)
        step.add_buffer(flat(pack.target.name, floats))
        return step.ending_in(f"pack_planar<{self._plan_name}>(step, {pack.target.name}, value);", pack)

    def convolution(self) -> Printed:
        kernel, down = self._kernel, self._kernel.down
        height = (self._band - 1) * down.stride + (down.window - 1) * down.dilation + 1
        band = flat(f"{self._name}_band", kernel.channels * height * self._pitch)
        sources = [kernel.right, *(load.attr for load in loads(kernel.left, kernel.body))]
        step = Step(self._name, sources, kernel.target, band)
        emitter = step.emitter
        inputs = {kernel.image: "image", kernel.channel: "channel", kernel.y: "y", kernel.x: "x"}
        step.define_vector("read", inputs, lambda: f"return {emitter.vector(kernel.left)};")

        image, y, x = _pixel_variables(kernel)
        group, column = self._group_and_column(kernel.batch, kernel.column)
        results = {group: "group", image: "image", column: "column", y: "y", x: "x"}
        result = make("hole", "float", *results, attr=kernel.result.attr)
        holes = {expr: result for expr in walk(kernel.body) if expr.op == "hole"}
        by_pixel = substitution({kernel.row: _row_of(image, y, x), **holes})
        address, body = by_pixel(kernel.address), by_pixel(kernel.body)
        step.define_vector(
            "finish", results, lambda: emitter.store(kernel.target, address, body), "Vec result"
        )
        arguments = f"step, {kernel.image.attr}, read, {kernel.right.name}, {band.name}, finish"
        return step.ending_in(f"convolve_planar<{self._plan_name}>({arguments});", kernel)

    def _group_and_column(self, batch: Expr, column: Expr) -> tuple[Expr, Expr]:
        return (column, batch) if self._kernel.depthwise else (batch, column)


def _pixel_variables(kernel: Convolution) -> tuple[Expr, Expr, Expr]:
    return kernel.image, var(kernel.down.results), var(kernel.across.results)


def _row_of(image: Expr, y: Expr, x: Expr) -> Expr:
    return index.dot([image, y, x], [y.attr * x.attr, x.attr, 1])
