"""Each kernel as one C++ step."""

from collections.abc import Callable, Sequence

from autokernel.codegen.candidate import Printed, PrintedStep, buffer_text
from autokernel.codegen.cpp.convolutions import printer as convolutions
from autokernel.codegen.cpp.groups import print_groups
from autokernel.codegen.cpp.lines import LinePlan, as_lines, line_knobs, line_plan, print_lines
from autokernel.codegen.cpp.reductions import GroupedMap
from autokernel.codegen.cpp.schedule import (
    VECTOR_WIDTHS,
    Plan,
    ceil_div,
    contraction_knobs,
    padded_columns,
    plan_for,
)
from autokernel.codegen.cpp.step import Step
from autokernel.codegen.cpp.values import CppEmitter, Loop
from autokernel.codegen.emitter import indented
from autokernel.codegen.expr import Expr, walk
from autokernel.codegen.index import literal
from autokernel.codegen.kernels import Contraction, Kernel, Map, Pack, Tensor, reads
from autokernel.codegen.rewrite import Lanes, substitution
from autokernel.codegen.rows import as_rows, has_row_reductions, runs_along
from autokernel.codegen.size import Size
from autokernel.core.knob import Choices, Knob

_ROW_PIECE = 2048  # a long row is shared among threads in pieces of this many elements


def knobs(kernels: Sequence[Kernel], shares_weights: bool = False) -> list[Knob]:
    found = [
        knob
        for prefix, kernel in _contractions(kernels)
        for knob in _knobs_of(kernel, prefix, shares_weights)
    ]
    found += convolutions.knobs(kernels, shares_weights)
    if any(isinstance(kernel, Map) for kernel in kernels):
        found += [
            Knob(name="map.sharing", values=("even", "serial", "dynamic"), concern="threading"),
            Knob(name="map.unroll", values=("1", "2", "4"), concern="compute"),
        ]
    return found


def print_kernels(kernels: Sequence[Kernel], choices: Choices) -> Printed:
    plans: dict[Tensor, Plan] = {}
    for prefix, contraction in _contractions(kernels):
        plans |= dict.fromkeys(
            [contraction.target, *contraction.packed], _plan_of(contraction, prefix, choices)
        )
    steps: list[PrintedStep] = []
    buffers: dict[str, str] = {}
    functions: list[str] = []
    convolved = convolutions.print_convolutions(kernels, choices)
    for position, kernel in enumerate(kernels):
        if part := convolved.get(kernel.target):
            functions.append(part.functions)
            steps += part.steps
            buffers |= part.buffers
            continue
        writes = [kernel.target]
        if isinstance(kernel, Contraction):
            floats = _scratch_floats(kernel, plans[kernel.target])
            writes.append(Tensor(f"sums{position}", (floats,), (1,)))
            buffers[writes[1].name] = buffer_text(writes[1], per_thread=True)
        kind = "convolve" if isinstance(plans.get(kernel.target), LinePlan) and writes[1:] else _kind(kernel)
        step = Step(f"{kind}{position}", reads(kernel), writes)
        if isinstance(kernel, GroupedMap):
            call = print_groups(step.emitter, kernel, choices)
        elif isinstance(kernel, Map):
            call = _print_map(step.emitter, as_rows(kernel), choices)
        elif isinstance(kernel, Pack):
            vectors = plans[kernel.target].tile_vectors
            call = _print_pack(step.emitter, kernel, vectors)
            batches, depth, columns = kernel.target.shape
            floats = batches * depth * padded_columns(columns, vectors)
            buffers[kernel.target.name] = buffer_text(Tensor(kernel.target.name, (floats,), (1,)))
        elif isinstance(plan := plans[kernel.target], LinePlan):
            call = print_lines(step.emitter, plan, writes[1], functions, f"Plan{position}")
        else:
            assert isinstance(kernel, Contraction)
            call = _print_contraction(
                step.emitter, kernel, plans[kernel.target], writes[1], functions, position
            )
        function, printed = step.ending_in(call, kernel)
        functions.append(function)
        steps.append(printed)
    return Printed("\n\n".join(functions), steps, buffers)


def _kind(kernel: Kernel) -> str:
    if isinstance(kernel, Contraction):
        return "attention" if kernel.softmax else "matmul"
    if isinstance(kernel, Pack):
        return "pack"
    return "reduce" if any(expr.op == "reduce" for expr in walk(kernel.body)) else "map"


def _contractions(kernels: Sequence[Kernel]) -> list[tuple[str, Contraction]]:
    """Each with the prefix of its knobs, which stays the same however fusion orders the kernels."""
    found = sorted((k for k in kernels if type(k) is Contraction), key=lambda kernel: kernel.row.serial)
    return [(f"{_kind(k)}{position}.", k) for position, k in enumerate(found)]


def _knobs_of(kernel: Contraction, prefix: str, shares_weights: bool = False) -> list[Knob]:
    lines = as_lines(kernel)
    return line_knobs(lines, prefix) if lines else contraction_knobs(kernel, prefix, shares_weights)


def _plan_of(kernel: Contraction, prefix: str, choices: Choices) -> Plan:
    # The knobs are those of the default fusion, in which this product may have had the other form.
    choices = {knob.name: knob.values[0] for knob in _knobs_of(kernel, prefix)} | choices
    lines = as_lines(kernel)
    return line_plan(lines, prefix, choices) if lines else plan_for(kernel, prefix, choices)


def _scratch_floats(kernel: Contraction, plan: Plan) -> int:
    block_columns = plan.block_panels * plan.tile_vectors * max(VECTOR_WIDTHS)
    if kernel.softmax:
        return plan.tile_rows * block_columns + plan.block_rows * padded_columns(
            kernel.column.attr, plan.tile_vectors
        )
    return plan.block_rows * block_columns


def _vector_function(
    emitter: CppEmitter,
    variables: dict[Expr, str],
    body: Callable[[], str],
    extra: str = "",
    capture: str = "=",
) -> str:
    """A lambda over `variables`, the last of which runs along the lanes."""
    parameters = ", ".join([*(f"Index {name}" for name in variables.values()), "int lanes"])
    loop = Loop(Lanes(list(variables)[-1]), count="lanes")
    return emitter.function(f"[{capture}]({parameters}{extra})", variables, loop, body)


def _print_map(emitter: CppEmitter, kernel: Map, choices: Choices) -> str:
    row, column = kernel.axes
    pieces = 1 if has_row_reductions(kernel) else ceil_div(column.attr, _ROW_PIECE)

    def store() -> str:
        return emitter.store(kernel.target, kernel.address, kernel.body)

    def run_row() -> str:
        if column.attr == 1:
            return store()
        span = f"0, {column.attr}"
        if pieces != 1:
            emitter.emit(f"const Index row = unit / {pieces}, begin = unit % {pieces} * {_ROW_PIECE};")
            span = f"begin, least(begin + {_ROW_PIECE}, {column.attr})"
        body = _vector_function(emitter, {column: "column"}, store, capture="&")
        return f"for_vectors<{choices.get('map.unroll', 1)}>({span}, {body});"

    work = emitter.function(f"[=](Index {'unit' if pieces != 1 else 'row'})", {row: "row"}, Loop(), run_row)
    return f"for_each<{choices.get('map.sharing', 'even')}>(step, {row.attr * pieces}, {work});"


def _print_pack(emitter: CppEmitter, kernel: Pack, vectors: int) -> str:
    variables = {kernel.batch: "batch", kernel.depth: "k", kernel.column: "column"}
    packer = "pack"
    if not runs_along(kernel.body, kernel.column) and runs_along(kernel.body, kernel.depth):
        packer, variables = (
            "pack_transposed",
            {kernel.batch: "batch", kernel.column: "column", kernel.depth: "k"},
        )
    value = _vector_function(emitter, variables, lambda: f"return {emitter.vector(kernel.body)};")
    sizes = ", ".join(map(str, kernel.target.shape))
    return f"{packer}<{vectors}>(step, {emitter.pointers[kernel.target]}, {sizes}, {value});"


def _print_contraction(
    emitter: CppEmitter, kernel: Contraction, plan: Plan, scratch: Tensor, functions: list[str], position: int
) -> str:
    kind, softmax = _kind(kernel), kernel.softmax
    place = {kernel.batch: "batch", kernel.row: "row"}
    constants: dict[str, object] = {"batches": kernel.batch.attr, "rows": kernel.row.attr}
    constants |= {"columns": kernel.column.attr, "depth": kernel.depth.attr}
    constants |= {
        name: getattr(plan, name) for name in ("tile_rows", "tile_vectors", "block_rows", "block_panels")
    }
    if softmax:
        constants |= {"keys": softmax.key.attr, "causal": int(softmax.causal)}
    else:
        constants |= {
            "segments": kernel.segment.attr,
            "block_depth": plan.block_depth,
            "prefetch": int(plan.prefetch),
        }
    varying = {name: value for name, value in constants.items() if isinstance(value, Size)}
    if "rows" in varying and not softmax:
        constants["usual_rows"] = int(kernel.row.attr)
    members = [f"Index {name};" for name in varying]
    members += [
        f"static constexpr Index {name} = {value};"
        for name, value in constants.items()
        if name not in varying
    ]
    members.append(f"static constexpr Sharing sharing = {plan.sharing};")
    functions.append("\n".join([f"struct Plan{position} {{", *indented(members, "  "), "};"]))

    run = place if softmax else {**place, kernel.segment: "segment"}
    start = substitution({kernel.depth: literal(0)})(kernel.left.args[0])
    head = f"[=]({', '.join(f'Index {name}' for name in run.values())})"
    pointer = emitter.pointers[kernel.left.attr]
    lambdas = {
        "left": emitter.function(head, run, Loop(), lambda: f"return {pointer} + {emitter.value(start)};")
    }
    if softmax:
        lambdas["score"] = _vector_function(
            emitter,
            {**place, softmax.key: "key"},
            lambda: f"return {emitter.vector(softmax.score)};",
            ", Vec product",
        )
    lambdas["finish"] = _vector_function(
        emitter,
        {**place, kernel.column: "column"},
        lambda: emitter.store(kernel.target, kernel.address, kernel.body),
        ", Vec result",
    )
    emitter.emit(*(f"const auto {name} = {text};" for name, text in lambdas.items()))
    left, *others = lambdas
    arguments = [left, *(emitter.pointers[tensor] for tensor in (*kernel.packed, scratch)), *others]
    if varying:
        arguments.append(f"Plan{position}{{{', '.join(map(str, varying.values()))}}}")
    masked = ", true" if softmax and softmax.masked else ""
    return f"{kind}<Plan{position}{masked}>(step, {', '.join(arguments)});"
