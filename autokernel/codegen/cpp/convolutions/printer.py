"""Each convolution as its steps: packed weights, the kernel, and changes of layout where they are needed."""

from collections.abc import Sequence
from dataclasses import replace

from autokernel.codegen import index
from autokernel.codegen.candidate import Printed
from autokernel.codegen.convolution import Convolution
from autokernel.codegen.cpp.convolutions.geometry import axis_type, axis_types, declarations
from autokernel.codegen.cpp.convolutions.planar import PLANAR, PlanarPrinter, can_be_planar
from autokernel.codegen.cpp.convolutions.schedule import (
    ConvolutionPlan,
    convolution_knobs,
    convolution_plan,
    scratch_floats,
)
from autokernel.codegen.cpp.convolutions.transforms import Matrix, Transform
from autokernel.codegen.cpp.schedule import padded_columns
from autokernel.codegen.cpp.step import Step, flat, joined, struct
from autokernel.codegen.expr import Expr, make, var, walk
from autokernel.codegen.fusion import constant_tensors
from autokernel.codegen.kernels import Kernel, Pack, Tensor, loads, reads
from autokernel.codegen.rewrite import Lanes, substitution
from autokernel.core.knob import Choices, Knob

_SHORT_RUN = 8  # with fewer channels, a padded copy pays: it joins the taps of a row into one run


def knobs(kernels: Sequence[Kernel], shares_weights: bool) -> list[Knob]:
    prepared = constant_tensors(kernels, ())
    return [
        knob
        for name, kernel in _named(kernels)
        for knob in convolution_knobs(kernel, f"{name}.", kernel.right in prepared, shares_weights)
    ]


def print_convolutions(kernels: Sequence[Kernel], choices: Choices) -> dict[Tensor, Printed]:
    """By their targets, the convolutions among `kernels` and the Packs of their weights."""
    packs = {kernel.target: kernel for kernel in kernels if isinstance(kernel, Pack)}
    printed = {}
    for name, kernel in _named(kernels):
        printer: PlanarPrinter | _Printer
        # The knobs are those of the default fusion, in which its result may have had another layout.
        if choices[f"{name}.method"] == PLANAR and can_be_planar(kernel):
            printer = PlanarPrinter(name, kernel, choices[f"{name}.sharing"])
        else:
            printer = _Printer(name, kernel, convolution_plan(kernel, f"{name}.", choices))
        printed[kernel.right] = printer.weights(packs[kernel.right])
        printed[kernel.target] = printer.convolution()
    return printed


def _named(kernels: Sequence[Kernel]) -> list[tuple[str, Convolution]]:
    """A name stays the same however fusion orders the kernels."""
    found = sorted((k for k in kernels if isinstance(k, Convolution)), key=lambda kernel: kernel.row.serial)
    return [(f"conv{position}", kernel) for position, kernel in enumerate(found)]


class _Printer:
    def __init__(self, name: str, kernel: Convolution, plan: ConvolutionPlan) -> None:
        self._name, self._plan, self._plan_name = name, plan, f"{name.capitalize()}Plan"
        self._given = kernel
        self._kernel = kernel if _reads_in_place(kernel) else _on_a_copy(kernel, f"{name}_image")
        self._method = "depthwise" if kernel.depthwise else "winograd" if plan.transforms else "convolve"

    def weights(self, pack: Pack) -> Printed:
        step = Step(f"{self._name}_pack", reads(pack), pack.target)
        step.declarations.append(self._declarations())
        variables = {pack.batch: "group", pack.depth: "k", pack.column: "column"}
        step.define_vector("value", variables, lambda: f"return {step.emitter.vector(pack.body)};")
        groups, depth, columns = pack.target.shape
        target, vectors = pack.target.name, self._plan.tile_vectors
        if self._plan.transforms:
            depth = self._plan.points * self._kernel.channels
            call = f"pack_winograd<{self._plan_name}>(step, {target}, value);"
        else:
            call = f"pack<{vectors}>(step, {target}, {groups}, {depth}, {columns}, value);"
        step.add_buffer(flat(target, groups * depth * padded_columns(columns, vectors)))
        return step.ending_in(call, pack)

    def convolution(self) -> Printed:
        kernel = self._kernel
        parts = [] if kernel is self._given else [self._stage()]
        pixel = var(kernel.down.results * kernel.across.results)
        by_pixel = substitution({kernel.row: index.dot([kernel.image, pixel], [pixel.attr, 1])})
        address = by_pixel(kernel.address)
        if Lanes(kernel.column).stride(address) != 1 and Lanes(pixel).stride(address) == 1:
            columns = kernel.batch.attr * padded_columns(kernel.column.attr, 1)
            held = Tensor(f"{self._name}_held", (kernel.row.attr, columns), (columns, 1))
            parts += [self._compute(held), self._finish_planes(held, pixel, address, by_pixel(kernel.body))]
        else:
            parts.append(self._compute(None))
        return joined(parts)

    def _declarations(self) -> str:
        kernel, plan = self._kernel, self._plan
        constants: dict[str, int] = {"channels": kernel.channels, "columns": kernel.column.attr}
        names = ["tile_rows", "prefetch"]
        if not kernel.depthwise:
            names += ["tile_vectors", "last_rows", "block_rows", "block_depth"]
        if self._method == "convolve":
            constants |= {"groups": kernel.batch.attr, "joined": _taps_join(kernel)}
            constants["streams"] = len(_streams(kernel))
        constants |= {name: getattr(plan, name) for name in names}
        types = [
            *axis_types(kernel),
            *map(_transform, ("DownTransform", "AcrossTransform"), plan.transforms or ()),
        ]
        header = "convolution" if self._method == "convolve" else self._method
        return declarations([header, "planes"], self._plan_name, constants, plan.sharing, types)

    def _stage(self) -> Printed:
        given, staged = self._given, self._kernel.left.attr
        step = Step(f"{self._name}_stage", _tensors(given.left), staged)
        step.add_buffer(staged)
        variables = {given.image: "image", given.channel: "channel", given.y: "y", given.x: "x"}
        step.define_vector("read", variables, lambda: f"return {step.emitter.vector(given.left)};")
        shape = f"{axis_type(given.down)}, {axis_type(given.across)}, {given.channel.attr}"
        return step.ending_in(f"stage_image<{shape}>(step, {given.image.attr}, read, {staged.name});", given)

    def _compute(self, held: Tensor | None) -> Printed:
        kernel = self._kernel
        target, epilogue = (held, []) if held else (kernel.target, _tensors(kernel.body))
        sums = None if kernel.depthwise else flat(f"{self._name}_sums", scratch_floats(kernel, self._plan))
        step = Step(self._name, [*_tensors(kernel.left), kernel.right, *epilogue], target, sums)
        if held:
            step.add_buffer(held)
        emitter = step.emitter
        start = substitution({kernel.channel: index.literal(0)})(kernel.left.args[0])
        step.define(
            "pixel",
            {kernel.image: "image", kernel.y: "y", kernel.x: "x"},
            lambda: f"return {emitter.pointers[kernel.left.attr]} + {emitter.value(start)};",
        )
        waiting = f"{target.name} + held_at<{kernel.column.attr}>({kernel.row.attr}, group, row, column)"

        def finish() -> str:
            if held:
                return f"store({waiting}, result);"
            return emitter.store(target, kernel.address, kernel.body)

        def touches() -> str:
            if held:
                return f"visit({waiting});"
            places = [f"{emitter.pointers[tensor]} + {emitter.value(at)}" for tensor, at in _streams(kernel)]
            return "\n".join(f"visit({place});" for place in places)

        place = {kernel.batch: "group", kernel.row: "row", kernel.column: "column"}
        step.define_vector("finish", place, finish, "Vec result")
        step.define("touches", place, touches, "auto visit")
        arguments = ["pixel", kernel.right.name, *([sums.name] if sums else []), "finish", "touches"]
        call = f"{self._method}<{self._plan_name}>(step, {kernel.image.attr}, {', '.join(arguments)});"
        return step.ending_in(call, self._given)

    def _finish_planes(self, held: Tensor, pixel: Expr, address: Expr, body: Expr) -> Printed:
        kernel = self._kernel
        step = Step(f"{self._name}_finish", [held, *_tensors(body)], kernel.target)
        variables = {kernel.batch: "group", kernel.image: "image", kernel.column: "column", pixel: "pixel"}
        result = make("hole", "float", *variables, attr=kernel.result.attr)
        body = substitution({expr: result for expr in walk(body) if expr.op == "hole"})(body)
        step.define_vector(
            "finish", variables, lambda: step.emitter.store(kernel.target, address, body), "Vec result"
        )
        shape = f"{kernel.batch.attr}, {kernel.column.attr}, {pixel.attr}"
        call = f"finish_planes<{shape}>(step, {kernel.image.attr}, {held.name}, finish);"
        return step.ending_in(call, self._given)


def _reads_in_place(kernel: Convolution) -> bool:
    if kernel.channel.attr > 1 and index.stride_along(kernel.left.args[0], kernel.channel) != 1:
        return False
    could_join = kernel.across.window > 1 and kernel.across.dilation == 1 and kernel.batch.attr == 1
    return kernel.depthwise or kernel.channels >= _SHORT_RUN or not could_join or _taps_join(kernel)


def _taps_join(kernel: Convolution) -> bool:
    dense = index.stride_along(kernel.left.args[0], kernel.x) == kernel.channels
    unpadded = kernel.across.padded_size == kernel.across.size
    return dense and unpadded and kernel.batch.attr == 1 and kernel.across.dilation == 1


def _on_a_copy(kernel: Convolution, name: str) -> Convolution:
    """The same convolution, of a padded channels-last tensor."""
    down, across = (
        replace(axis, size=axis.padded_size, padding=0, trailing=0) for axis in (kernel.down, kernel.across)
    )
    point = kernel.image, var(down.size), var(across.size), kernel.channel
    shape = tuple(variable.attr for variable in point)
    staged = Tensor(name, shape, index.contiguous_strides(shape))
    left = staged.load(index.dot(point, staged.strides))
    return replace(kernel, left=left, y=point[1], x=point[2], down=down, across=across)


def _streams(kernel: Convolution) -> list[tuple[Tensor, Expr]]:
    """Where the epilogue touches a new line for each row: its target, and such operands as a residual."""
    operands = [
        (load.attr, load.args[0])
        for load in loads(kernel.body)
        if {kernel.row, kernel.column} <= load.free and not loads(load.args[0])
    ]
    return [(kernel.target, kernel.address), *operands]


def _tensors(expr: Expr) -> list[Tensor]:
    return [load.attr for load in loads(expr)]


def _transform(name: str, transform: Transform) -> str:
    def constant(element: str, name: str, matrix: Matrix) -> str:
        rows = ", ".join(f"{{{', '.join(f'{value + 0:.17g}' for value in row)}}}" for row in matrix)
        return f"static constexpr {element} {name}[{len(matrix)}][{len(matrix[0])}] = {{{rows}}};"

    sizes = f"span = {transform.span}, points = {transform.points}, results = {transform.results}"
    members = [
        f"static constexpr int {sizes};",
        constant("float", "inputs", transform.inputs),
        constant("double", "weights", transform.weights),
        constant("float", "outputs", transform.outputs),
    ]
    return struct(name, members)
