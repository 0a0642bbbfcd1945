"""What products and attention share: the sources of their tiles, their epilogue, and their Plan."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from autokernel.codegen.cuda.function import Shape, define, index_type, pointers_of
from autokernel.codegen.cuda.packs import WORD_BYTES, Packs, best_packs
from autokernel.codegen.cuda.values import C_TYPES, CudaEmitter, may_approximate
from autokernel.codegen.emitter import indented
from autokernel.codegen.expr import Expr, make
from autokernel.codegen.gpu.function import Function, has_tensor_cores
from autokernel.codegen.gpu.maps import step
from autokernel.codegen.gpu.splits import Partials
from autokernel.codegen.kernels import Attention, Map, Product
from autokernel.codegen.rewrite import substitution
from autokernel.codegen.size import varies

RESULT_PADDING = 8  # floats after each row of Results in tile.cuh


class Source(NamedTuple):
    """An operand, as Tile::fill takes it."""

    load: Expr
    outer: Expr
    depth: Expr
    along_depth: bool
    in_runs: bool

    def tile_bytes(self, outer: int, depth: int) -> int:
        lines, length = (outer, depth) if self.along_depth else (depth, outer)
        return lines * (length * self.load.attr.dtype.itemsize + WORD_BYTES)


def source(load: Expr, outer: Expr, depth: Expr, along_depth: bool | None = None) -> Source:
    """Reads 16 bytes at a time where they are sure to be aligned, in either direction unless one is given."""
    address, run = load.args[0], WORD_BYTES // load.attr.dtype.itemsize
    for along in (True, False) if along_depth is None else (along_depth,):
        variable = depth if along else outer
        if variable.attr % run == 0 and (packs := Packs(variable, run)).start(packs.split(address)):
            return Source(load, outer, depth, along, in_runs=True)
    if along_depth is None:
        along_depth = step(address, depth) == 1 or step(address, outer) != 1
    return Source(load, outer, depth, along_depth, in_runs=False)


def _element_type(dtype: torch.dtype) -> str:
    return "tf32" if dtype == torch.float32 and has_tensor_cores(dtype) else C_TYPES[dtype]


def whole(size: int, unit: int) -> int:
    return math.ceil(size / unit) * unit


class TilePrinter:
    """Prints the lambdas that a header's function takes, and then the kernel that calls it.

    `finish` gets `parameters`, in whose terms `holes` spells each plane of Partials. It may use `lane`.
    """

    def __init__(
        self, kernel: Product | Attention, splits: int, parameters: str, holes: Mapping[Expr, str]
    ) -> None:
        partials = Partials(kernel, splits)
        stores, self._joining = [(kernel.address, kernel.body)], []
        if splits > 1:
            stores, self._joining = list(zip(partials.addresses, holes, strict=True)), partials.joined()
            kernel = replace(kernel, target=partials.tensor, address=stores[0][0], body=stores[0][1])
        self._kernel = kernel
        roots = [expr for expr, _ in kernel.nests]
        self._emitter = CudaEmitter(pointers_of(kernel), may_approximate(kernel.target, *roots))
        self._packs = best_packs(kernel.column, kernel.target.load(kernel.address))
        self._lambdas: list[str] = []
        self._finish(partials.split, parameters, holes, stores)

    def _finish(
        self, split: Expr, parameters: str, holes: Mapping[Expr, str], stores: Sequence[tuple[Expr, Expr]]
    ) -> None:
        kernel, packs = self._kernel, self._packs
        named = {
            hole: make("hole", "float", packs.chunk, packs.lane, attr=text) for hole, text in holes.items()
        }
        fill = substitution(named)
        variables = {kernel.batch: "batch", split: "split", kernel.row: "row", packs.chunk: "chunk"}

        def body() -> str:
            self._emitter.emit(f"[[maybe_unused]] const Index chunk = column / {packs.lanes};")
            return "\n".join(
                self._emitter.store(packs, kernel.target, packs.split(address), packs.split(fill(value)))
                for address, value in stores
            )

        head = f"Index batch, Index split, Index row, Index column, {parameters}"
        self._add("finish", self._emitter.function(head, variables, body))

    def value(self, name: str, variables: Mapping[Expr, str], expr: Expr, *more: str) -> None:
        head = ", ".join([*(f"Index {each}" for each in variables.values()), *more])
        self._add(
            name, self._emitter.function(head, variables, lambda: f"return {self._emitter.value(expr)};")
        )

    def source(self, name: str, operand: Source) -> None:
        emitter = self._emitter

        def body() -> str:
            address = f"{emitter.pointers[operand.load.attr]} + {emitter.value(operand.load.args[0])}"
            return f"return {address};" if operand.in_runs else f"return load<1>({address})[0];"

        variables = {self._kernel.batch: "batch", operand.outer: "outer", operand.depth: "k"}
        self._add(name, emitter.function("Index batch, Index outer, Index k", variables, body))

    def define(self, name: str, function: str, plan: Mapping[str, int], shape: Shape) -> list[Function | Map]:
        kernel = self._kernel
        sizes = {"rows": kernel.row.attr, "columns": kernel.column.attr, "depth": kernel.depth.attr}
        down = step(kernel.address, kernel.column) != 1 and step(kernel.address, kernel.row) == 1
        common = {"lanes": self._packs.lanes, "finish_down": down, "shared_bytes": shape.shared_bytes}
        constants = {**sizes, **plan, **common}
        varying = {key: constants.pop(key) for key, size in list(constants.items()) if varies(size)}
        members = [
            f"using Element = {_element_type(kernel.operands[0].attr.dtype)};",
            f"using Index = {index_type(kernel)};",
            *(f"Index {key};" for key in varying),
            *(
                f"static constexpr {'bool' if type(size) is bool else 'Index'} {key} = {str(size).lower()};"
                for key, size in constants.items()
            ),
        ]
        given = f"{name}_plan{{{', '.join(map(str, varying.values()))}}}"
        start = f"ak::{function}_by({given}, " if varying else f"ak::{function}<{name}_plan>("
        self._emitter.emit(f"{start}{', '.join(self._lambdas)});")
        struct = [f"struct {name}_plan {{", *indented(members, "  "), "};"]
        return [define(name, kernel, self._emitter, shape, struct), *self._joining]

    def _add(self, name: str, text: str) -> None:
        self._emitter.emit(f"const auto {name} = {text};")
        self._lambdas.append(name)
