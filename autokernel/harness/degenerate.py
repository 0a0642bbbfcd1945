"""Finds what makes a problem a weak test of a kernel, or its speedups meaningless."""

import torch

from autokernel.harness.cases import FRESH
from autokernel.harness.compare import same_bits
from autokernel.harness.memory import tensors_in
from autokernel.harness.reference import Reference


def warnings_about(reference: Reference) -> tuple[str, ...]:
    example, fresh = reference.example, reference.trial(FRESH)
    inputs = tensors_in(example.inputs)
    others = fresh.expectation.answers if fresh else {}
    drawn_anew = fresh is not None and not all(map(same_bits, inputs, tensors_in(fresh.inputs)))
    found = []
    for name, answer in example.expectation.answers.items():
        if not answer.numel() or not name.startswith("output"):
            continue
        if not answer.isfinite().any():
            found.append(f"{name} holds nothing but NaN and infinities on the example inputs")
        elif _is_residue(answer, example.expectation.scale(name)):
            found.append(f"{name} is zero but for rounding on the example inputs")
        elif drawn_anew and name in others and _alike(answer, others[name]):
            kind = "a constant" if (answer == answer.flatten()[0]).all() else "the same"
            found.append(f"{name} is {kind} on the example and on fresh inputs like it")
        elif any(same_bits(answer, each) for each in inputs):
            found.append(f"{name} equals an input on the example inputs")
    return tuple(f"The problem is degenerate: {text}, so a speedup on it may mean little." for text in found)


def _is_residue(answer: torch.Tensor, scale: float) -> bool:
    return answer.is_floating_point() and answer.abs().max().item() < 1e-3 * scale


def _alike(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Stops at the first stretch that differs, as outputs can be large."""
    if first.shape != second.shape:
        return False
    pieces = zip(first.flatten().split(1 << 16), second.flatten().split(1 << 16), strict=True)
    return all(torch.allclose(a.double(), b.double(), rtol=1e-6, atol=0) for a, b in pieces)
