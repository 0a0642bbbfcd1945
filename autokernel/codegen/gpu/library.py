"""A Product as declared calls of the vendor's library (cuBLAS), followed by one kernel for its epilogue."""

from dataclasses import replace

from autokernel.codegen import index
from autokernel.codegen.candidate import PrintedStep
from autokernel.codegen.emitter import indented, pointer_names
from autokernel.codegen.expr import Expr, walk
from autokernel.codegen.gpu.contractions import finish
from autokernel.codegen.gpu.function import Function, operands
from autokernel.codegen.kernels import Map, Product, Tensor, reads
from autokernel.codegen.size import in_python, names_used


def can_call(kernel: Product) -> bool:
    """Whether every operand is a strided view."""
    return all(_view(operand, "", *_axes(kernel, operand)) for operand in kernel.operands)


def needs_no_epilogue(kernel: Product) -> bool:
    point = kernel.batch, kernel.row, kernel.column
    in_order = index.dot(point, index.contiguous_strides([axis.attr for axis in point]))
    return (
        kernel.body is _call_result(kernel, kernel.results[0])
        and kernel.address is in_order
        and kernel.target.dtype == kernel.left.attr.dtype
    )


def print_calls(name: str, kernel: Product) -> list[Function | Map]:
    if needs_no_epilogue(kernel):
        return [_call(name, kernel)]
    point = kernel.batch, kernel.row, kernel.column
    shape = tuple(axis.attr for axis in point)
    calls, stored = [], {}
    for number, (right, hole) in enumerate(zip(kernel.rights, kernel.results, strict=True)):
        label = f"{kernel.target.name}_product{number}"
        tensor = Tensor(label, shape, index.contiguous_strides(shape), kernel.left.attr.dtype)
        body = _call_result(kernel, hole)
        part = replace(kernel, target=tensor, rights=(right,), results=(hole,), body=body)
        calls.append(_call(f"{name}_{number}", part))
        stored[body] = tensor.load(index.dot(point, tensor.strides))
    return [*calls, *finish(kernel, stored)]


def _call_result(kernel: Product, hole: Expr) -> Expr:
    """`hole`, with its bias if the library can add that."""
    users = [expr for expr in walk(kernel.body) if hole in expr.args]
    if len(users) != 1 or users[0].op != "add" or kernel.batch.attr > 1:
        return hole
    bias = users[0].args[1]
    fits = bias.op == "load" and bias.attr.dtype == kernel.left.attr.dtype and bias.free == {kernel.column}
    return users[0] if fits and _view(bias, "", kernel.column) else hole


@in_python()
def _call(name: str, kernel: Product) -> Function:
    """The kernel's body is its one result, or that plus a bias."""
    pointers = pointer_names(reads(kernel))
    views = {
        label: _view(load, pointers[load.attr], *_axes(kernel, load))
        for label, load in zip(("left", "right"), kernel.operands, strict=True)
    }
    function = "bmm" if kernel.batch.attr > 1 else "mm"
    if kernel.body.op == "add":
        bias = kernel.body.args[1]
        function, views = "addmm", {"bias": _view(bias, pointers[bias.attr], kernel.column), **views}
    product = f"torch.{function}({', '.join(views)})"
    lines = [
        *(f"{label} = {view}" for label, view in views.items()),
        f"return {product}.contiguous().as_strided({_tuples(kernel.target.shape, kernel.target.strides)})",
    ]
    sizes = names_used("\n".join(lines))
    text = "\n".join([f"def {name}({', '.join([*pointers.values(), *sizes])}):", *indented(lines, "    ")])
    step = PrintedStep(kernel, f"Library({name}, {operands(kernel, *sizes)})")
    return Function(text, step, is_library=True)


def _tuples(*rows: tuple[int, ...]) -> str:
    return ", ".join(f"({', '.join(map(str, row))}{',' * (len(row) == 1)})" for row in rows)


def _axes(kernel: Product, operand: Expr) -> list[Expr]:
    axes = [kernel.row, kernel.depth] if operand is kernel.left else [kernel.depth, kernel.column]
    return [kernel.batch, *axes] if kernel.batch.attr > 1 else axes


def _view(load: Expr, pointer: str, *axes: Expr) -> str | None:
    tensor, (terms, offset) = load.attr, index.terms_of(load.args[0])
    if not index.is_dense(tensor.shape, tensor.strides) or any(a not in axes or c < 0 for a, c in terms):
        return None
    shape, strides = tuple(axis.attr for axis in axes), tuple(dict(terms).get(axis, 0) for axis in axes)
    # A stride of 0 on an axis of size 1 would make PyTorch copy the operand for the library.
    reach = max(size * stride for size, stride in zip(shape, strides, strict=True)) or 1
    strides = tuple(reach if size == 1 else stride for size, stride in zip(shape, strides, strict=True))
    return f"view({pointer}, {_tuples(tensor.strides, shape, strides)}, {offset})"
