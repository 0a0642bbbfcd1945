"""Expressions as statements on tiles of two axes. A loop variable is a scalar, or runs along one axis."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch

from autokernel.codegen import index
from autokernel.codegen.emitter import INFIX, Emitter, indented
from autokernel.codegen.expr import Expr
from autokernel.codegen.kernels import Tensor
from autokernel.codegen.size import varies

INDENT = "    "
DOWN, ACROSS = "[:, None]", "[None, :]"
_MAX_INT32 = 2**31 - 2**20  # leaves room for the lanes of a tile that hang over the edge
_FLOAT32 = torch.finfo(torch.float32)
_TYPES = {"float": "tl.float32", "int": "tl.int64", "bool": "tl.int1"}
_FORMS = {name: f"tl.{name}({{}})" for name in ("abs", "exp", "log", "erf", "sin", "cos", "floor", "ceil")}
_FORMS |= {name: f"libdevice.{name}({{}})" for name in ("tanh", "log1p", "expm1")}
_FORMS |= {name: f"{{}} {symbol} {{}}" for name, symbol in INFIX.items()}
_FORMS |= {
    "sqrt": "tl.sqrt_rn({})",
    "pow": "libdevice.pow({}, {})",
    "maximum": "tl.maximum({}, {}, tl.PropagateNan.ALL)",
    "minimum": "tl.minimum({}, {}, tl.PropagateNan.ALL)",
    "where": "tl.where({}, {}, {})",
    "wrap32": "{}.to(tl.int32).to(tl.int64)",
    "neg": "-{}",
    "not": "~{}",
}


def literal(value: float) -> str:
    return repr(value) if math.isfinite(value) else f'float("{value}")'


def scaled(text: str, factor: int, reach: int) -> str:
    """A 32-bit `text` times `factor`, in 64 bits if the product may come to `reach`."""
    if text == "0":
        return text
    text = f"tl.cast({text}, tl.int64)" if varies(reach) or reach > _MAX_INT32 else text
    return text if factor == 1 else f"{text} * {factor}"


class TileEmitter(Emitter[tuple[str, ...]]):
    """Its context is the conditions of the branches that are open. Integers from data have 64 bits."""

    floordiv = "//"

    def __init__(self, pointers: Mapping[Tensor, str]) -> None:
        super().__init__(())
        self.pointers = pointers
        self.known: dict[Expr, str] = {}  # the holes and the reductions, which the caller computes
        self.masks: dict[Expr, str] = {}  # of the variables whose tiles may hang over their edge
        self._tiled: set[Expr] = set()

    def declare(self, variable: Expr, name: str, text: str) -> None:
        """A scalar variable, from here to the end of the scope."""
        self.emit(f"{name} = {text}")
        self.scopes[-1].variables = {**self.scopes[-1].variables, variable: name}
        self.masks.pop(variable, None)
        self._tiled.discard(variable)

    def declare_tile(
        self, variable: Expr, name: str, start: str, width: int, along: str, inside: bool = False
    ) -> None:
        """A variable that takes `width` values from `start`, a multiple of `width`."""
        if width == 1:
            if variable.attr > 1:
                self.declare(variable, name, start)
            return
        lanes = f"tl.arange(0, {width}){along}"
        self.declare(variable, name, lanes if start == "0" else f"{start} + {lanes}")
        self._tiled.add(variable)
        if variable.attr % width and not inside:
            self.masks[variable] = f"{name}_in"
            self.emit(f"{name}_in = {name} < {variable.attr}")

    @contextmanager
    def loop(self, head: str) -> Iterator[None]:
        with self.scope({}, self.context) as lines:
            yield
        self.emit(f"for {head}:", *indented(lines, INDENT))

    def dot_operand(self, load: Expr, *axes: Expr) -> str:
        """The whole tile over `axes`, in its own type, with zeros past the edges."""
        return self._load(load, axes)

    def store(self, target: Tensor, address: Expr, value: str, axes: Sequence[Expr]) -> None:
        masks = self._masks_of(address, axes)
        pointer = self._pointer(target, address, axes, is_tile=True)
        self.emit(f"tl.store({pointer}, {value}{', ' + ' & '.join(masks) if masks else ''})")

    def value(self, expr: Expr) -> str:
        return self.known.get(expr) or super().value(expr)

    def data(self, expr: Expr) -> str:
        """Like `value`, but always a tensor of the expression's kind."""
        is_index = expr.op in index.INDEX_OPS
        text = self.value(expr)
        return f"tl.cast({text}, {_TYPES[expr.kind]})" if is_index or _is_literal(expr) else text

    def assignment(self, name: str, expr: Expr, text: str) -> str:
        return f"{name} = {text}"

    def format(self, expr: Expr) -> str:
        match expr.op:
            case "const":
                text = literal(expr.attr)
                return text if _is_literal(expr) else f"tl.cast({text}, {_TYPES[expr.kind]})"
            case "load":
                is_narrow = expr.attr.dtype in (torch.float16, torch.bfloat16, torch.int32)
                return self._load(expr) + f".to({_TYPES[expr.kind]})" * is_narrow
            case "checked":
                return self._checked(expr)
            case "branch":
                condition = self.value(expr.args[0])
                sides = zip(expr.args[1:], (condition, f"~{condition}"), strict=True)
                return _FORMS["where"].format(condition, *(self._guarded(*side) for side in sides))
            case "cast":
                source = self.data(expr.args[0])
                return f"{source} != 0" if expr.kind == "bool" else f"{source}.to({_TYPES[expr.kind]})"
        # A literal takes the type of the tensor beside it.
        typed = any(arg.kind != "bool" and not _is_literal(arg) for arg in expr.args)
        typed |= (expr.op, expr.kind) == ("where", "float")
        texts = (self.value(arg) if typed and _is_literal(arg) else self.data(arg) for arg in expr.args)
        return _FORMS[expr.op].format(*texts)

    def _format_index(self, expr: Expr) -> str:
        if expr.op != "affine":
            return super()._format_index(expr)
        terms, constant = index.terms_of(expr)
        ends = [end * c for atom, c in terms for end in index.bounds(atom)]
        reach = _MAX_INT32 + 1 if varies(*ends) else abs(constant) + sum(map(abs, ends))
        parts = [scaled(self.value(atom), c, reach) for atom, c in terms]
        return " + ".join([*parts, str(constant)] if constant else parts).replace("+ -", "- ")

    def _pointer(self, tensor: Tensor, address: Expr, axes: Sequence[Expr], is_tile: bool) -> str:
        """Each variable's offset is added by itself, so it is hoisted, and has 64 bits only if it must."""
        terms, constant = index.terms_of(address)
        groups: dict[frozenset[Expr], index.Terms] = {}
        for atom, coefficient in terms:
            groups.setdefault(atom.free, []).append((atom, coefficient))
        offsets = sorted(map(index.affine, groups.values()), key=self._home)
        parts = [self.pointers[tensor], *map(self.value, offsets)]
        if constant:
            parts.insert(1, f"tl.cast({constant}, tl.int64)" if abs(constant) > _MAX_INT32 else str(constant))
        parts += [f"0 * {self.value(axis)}" for axis in axes if axis in self._tiled - address.free]
        if is_tile and self._tiled.isdisjoint([*address.free, *axes]):
            parts.append("tl.zeros([1, 1], tl.int32)")
        return " + ".join(parts)

    def _masks_of(self, address: Expr, axes: Sequence[Expr] = ()) -> list[str]:
        variables = sorted({*address.free, *axes}, key=lambda variable: variable.serial)
        return [*(self.masks[each] for each in variables if each in self.masks), *self.context]

    def _load(self, load: Expr, axes: Sequence[Expr] = ()) -> str:
        masks = self._masks_of(load.args[0], axes)
        pointer = self._pointer(load.attr, load.args[0], axes, is_tile=bool(masks))
        return f"tl.load({pointer}, {' & '.join(masks)}, 0)" if masks else f"tl.load({pointer})"

    def _checked(self, expr: Expr) -> str:
        """As in PyTorch's kernels, an index out of range ends the launch with an error."""
        position, valid = self.data(expr.args[0]), self.fresh("valid")
        self.emit(f"{valid} = ({position} >= 0) & ({position} < {expr.attr})")
        excused = "".join(f" | ~({mask})" for mask in self._masks_of(expr))
        self.emit(f'tl.device_assert({valid}{excused}, "index out of range")')
        return f"tl.where({valid}, {position}, 0)"

    def _guarded(self, expr: Expr, condition: str) -> str:
        with self.scope({}, (*self.context, condition), guard=True) as lines:
            text = self.value(expr) if expr.kind == "float" else self.data(expr)
        self.emit(*lines)
        return text


def _is_literal(expr: Expr) -> bool:
    """Whether Triton would read the constant as it is meant. It takes some floats for fp64."""
    if expr.op != "const" or expr.kind == "bool":
        return False
    size = abs(expr.attr)
    return expr.kind == "int" or not math.isfinite(size) or size == 0 or _FLOAT32.tiny <= size <= _FLOAT32.max
