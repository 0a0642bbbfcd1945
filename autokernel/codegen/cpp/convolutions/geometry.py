"""Spells a convolution's geometry as the types that window.h defines."""

from collections.abc import Iterable, Mapping

from autokernel.codegen.convolution import Axis, Convolution
from autokernel.codegen.cpp.step import plan_struct


def axis_type(axis: Axis) -> str:
    return (
        f"Axis<{axis.size}, {axis.window}, {axis.stride}, {axis.padding}, {axis.dilation}, {axis.trailing}>"
    )


def axis_types(kernel: Convolution) -> list[str]:
    return [f"using Down = {axis_type(kernel.down)};", f"using Across = {axis_type(kernel.across)};"]


def declarations(
    headers: Iterable[str], name: str, constants: Mapping[str, int], sharing: str, types: Iterable[str]
) -> str:
    includes = [f'#include "ak/{header}.h"' for header in headers]
    # In an unnamed namespace, or the loader would give every candidate the matrices of the first.
    return "\n".join([*includes, "namespace {", plan_struct(name, constants, sharing, types), "}"])
