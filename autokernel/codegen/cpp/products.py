"""Prints products and attention onto matmul.h and attention.h, and the packing of their right sides."""

from autokernel.codegen import index
from autokernel.codegen.candidate import Printed
from autokernel.codegen.cpp.schedule import (
    FEW_ROWS,
    MORE_ROWS,
    Plan,
    for_many_rows,
    padded_columns,
    scratch_floats,
)
from autokernel.codegen.cpp.step import Step, flat, plan_argument, plan_struct
from autokernel.codegen.kernels import Contraction, Pack, reads
from autokernel.codegen.rewrite import substitution
from autokernel.codegen.rows import runs_along
from autokernel.codegen.size import Size, ceil_div

_FEWEST_LANES = 4


def product_kind(kernel: Contraction) -> str:
    """The name of its header's function, and of its knobs."""
    return "attention" if kernel.softmax else "matmul"


def print_pack(kernel: Pack, position: int, vectors: int, narrow: bool = False) -> Printed:
    step = Step(f"pack{position}", reads(kernel), kernel.target)
    batches, depth, columns = kernel.target.shape
    flags = ceil_div(columns, vectors * _FEWEST_LANES) if narrow else 0
    step.add_buffer(flat(kernel.target.name, batches * depth * padded_columns(columns, vectors) + flags))
    if not runs_along(kernel.body, kernel.column) and runs_along(kernel.body, kernel.depth):
        packer, axes = "pack_transposed", {kernel.column: "column", kernel.depth: "k"}
    else:
        packer, axes = "pack", {kernel.depth: "k", kernel.column: "column"}
    emitter = step.emitter
    value = emitter.vector_function(
        {kernel.batch: "batch", **axes}, lambda: f"return {emitter.vector(kernel.body)};"
    )
    call = f"{packer}<{vectors}>(step, {kernel.target.name}, {batches}, {depth}, {columns}, {value});"
    if narrow:
        form = f"{vectors}, {str(packer != 'pack').lower()}"
        call = f"pack_narrow<{form}>(step, {kernel.target.name}, {depth}, {columns}, {value});"
    return step.ending_in(call, kernel)


def print_product(kernel: Contraction, position: int, plan: Plan) -> Printed:
    kind, softmax, many = product_kind(kernel), kernel.softmax, for_many_rows(kernel, plan)
    sums = flat(f"sums{position}", max(scratch_floats(kernel, each) for each in (plan, many or plan)))
    step = Step(f"{kind}{position}", reads(kernel), kernel.target, sums)
    emitter = step.emitter

    place = {kernel.batch: "batch", kernel.row: "row"}
    start = substitution({kernel.depth: index.literal(0)})(kernel.left.args[0])
    step.define(
        "left",
        place if softmax else {**place, kernel.segment: "segment"},
        lambda: f"return {emitter.pointers[kernel.left.attr]} + {emitter.value(start)};",
    )
    arguments = ["left", *(emitter.pointers[tensor] for tensor in (*kernel.packed, sums))]
    if softmax:
        at_key = {**place, softmax.key: "key"}
        step.define_vector("score", at_key, lambda: f"return {emitter.vector(softmax.score)};", "Vec product")
        arguments.append("score")
    step.define_vector(
        "finish",
        {**place, kernel.column: "column"},
        lambda: emitter.store(kernel.target, kernel.address, kernel.body),
        "Vec result",
    )
    variant = ", true" if (softmax.masked if softmax else plan.narrow) else ""

    def call(name: str, chosen: Plan, usual_rows: int) -> str:
        constants = _constants(kernel, chosen, usual_rows)
        step.declarations.append(plan_struct(name, constants, chosen.sharing))
        given = [*arguments, "finish", *plan_argument(name, constants)]
        return f"{kind}<{name}{variant}>(step, {', '.join(given)});"

    if many:
        emitter.emit(f"if ({kernel.row.attr} > {FEW_ROWS}) return {call(f'Tall{position}', many, MORE_ROWS)}")
    return step.ending_in(call(f"Plan{position}", plan, int(kernel.row.attr)), kernel)


def _constants(kernel: Contraction, plan: Plan, usual_rows: int) -> dict[str, int]:
    constants = {
        "batches": kernel.batch.attr,
        "rows": kernel.row.attr,
        "columns": kernel.column.attr,
        "depth": kernel.depth.attr,
        "tile_rows": plan.tile_rows,
        "tile_vectors": plan.tile_vectors,
        "block_rows": plan.block_rows,
        "block_panels": plan.block_panels,
    }
    if kernel.softmax:
        return constants | {"keys": kernel.softmax.key.attr, "causal": kernel.softmax.causal}
    constants |= {"segments": kernel.segment.attr, "block_depth": plan.block_depth, "prefetch": plan.prefetch}
    if isinstance(kernel.row.attr, Size):
        constants["usual_rows"] = usual_rows
    return constants
