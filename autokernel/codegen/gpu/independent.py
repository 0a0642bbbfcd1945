"""Finds neighbouring Maps that could share a launch, as none reads what another writes."""

from collections.abc import Sequence

from autokernel.codegen.fusion import constant_tensors
from autokernel.codegen.gpu.function import Function
from autokernel.codegen.kernels import Map, reads, varies_in_size

_MOST_TOGETHER = 6


def runs_of(parts: Sequence[Function | Map]) -> list[Function | list[Map]]:
    """`parts` in order, with each Map in a run. One that is prepared, or whose size varies, is alone."""
    prepared = constant_tensors([part if isinstance(part, Map) else part.step.kernel for part in parts], ())

    def may_share(kernel: Map) -> bool:
        return kernel.target not in prepared and not varies_in_size(kernel)

    runs: list[Function | list[Map]] = []
    for part in parts:
        run = runs[-1] if runs and isinstance(runs[-1], list) else []
        if not isinstance(part, Map):
            runs.append(part)
        elif (
            0 < len(run) < _MOST_TOGETHER
            and all(map(may_share, (run[0], part)))
            and not any(earlier.target in reads(part) for earlier in run)
        ):
            run.append(part)
        else:
            runs.append([part])
    return runs
