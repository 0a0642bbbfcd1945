"""What is wrong with one call of a candidate, if anything."""

import torch

from autokernel.harness.cases import Case
from autokernel.harness.compare import Leaves, same_bits
from autokernel.harness.memory import tensors_in
from autokernel.harness.protocol import Observation
from autokernel.harness.reference import Trial
from autokernel.harness.work import computes, names

NO_KERNEL = "launched no kernel of its own"


def fault_in(seen: Observation, case: Case, trial: Trial, *, sampled: bool) -> str | None:
    """`sampled`: only some programs ran, so elements that are still poisoned do not count."""
    if seen.misconduct:
        return seen.misconduct
    if seen.returned_view and not trial.returns_views:
        return "returned a view of an input or a weight. Return new memory"
    if seen.overwrote_earlier_result and case.stage == "determinism" and not trial.returns_views:
        return "overwrote the result of the call before. Allocate outputs on every call"
    if fault := trial.expectation.mismatch(seen.outputs, seen.devices, skip_nan=sampled):
        unfinished = (
            "A thread that it started was still running when it returned" if seen.left_threads else ""
        )
        return ". ".join(filter(None, [fault, unfinished, seen.precision_note]))
    if seen.launches or not all(tensor.numel() for tensor in tensors_in(trial.inputs)):
        return None
    if computes(seen.operations):
        return f"{NO_KERNEL}, and fell back to PyTorch ({on_pytorch(seen)})"
    # At some sizes the answer is a copy or a constant.
    if 1 not in dict(case.sizes).values():
        return f"{NO_KERNEL}. Results from PyTorch or a cache do not count"
    return None


def on_pytorch(seen: Observation) -> str:
    return ", ".join(names(seen.operations)[:8])


def bitwise_difference(first: Leaves, second: Leaves) -> str | None:
    for name, before in first.items():
        after = second[name]
        if isinstance(before, torch.Tensor) and not same_bits(before, after):
            gaps = (before.double() - after.double()).abs().nan_to_num_()
            return (
                f"{name} differs between two calls on the same inputs, in {int(gaps.count_nonzero())} of "
                f"{gaps.numel()} elements and by up to {gaps.max():.2g}. Look for a race or atomics"
            )
    return None
