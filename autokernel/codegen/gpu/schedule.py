"""From loop nests to the kernels that a GPU runs: Maps of (row, column), Products and Attentions."""

from collections.abc import Sequence

from autokernel.codegen.fusion import Recompute, fuse
from autokernel.codegen.gpu.contractions import fold_groups, join_products, read_in_place
from autokernel.codegen.gpu.maps import row_programs
from autokernel.codegen.gpu.siblings import widen_products
from autokernel.codegen.gpu.spelled_attention import find_attention
from autokernel.codegen.kernels import Attention, Kernel, Lowered, Map, Product


def tile_programs(lowered: Lowered, recompute: Recompute) -> list[Kernel]:
    programs: list[Kernel] = []
    kernels = fuse(read_in_place(lowered), recompute)
    for combine in (find_attention, join_products, widen_products):
        kernels = combine(kernels, lowered.outputs)
    for kernel in kernels:
        if isinstance(kernel, Map):
            programs += row_programs(kernel)
        else:
            assert isinstance(kernel, Product | Attention)
            programs.append(fold_groups(kernel))
    return programs


def knob_prefixes(kernels: Sequence[Kernel]) -> dict[Kernel, str]:
    """For each contraction, a prefix such as "matmul0." that stays the same however fusion orders them."""
    found = sorted((k for k in kernels if isinstance(k, Product | Attention)), key=lambda k: k.column.serial)
    return {k: f"{'matmul' if isinstance(k, Product) else 'attention'}{n}." for n, k in enumerate(found)}
