"""One call with all that it yields, made in the same way of the reference and of a candidate."""

from collections.abc import Collection
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch

from autokernel.harness.compare import Leaves, leaves, same_bits


@dataclass(frozen=True)
class CallPlan:
    effects: tuple[str, ...] = ()  # the inputs and buffers that the reference writes to
    parameters: tuple[str, ...] | None = None  # those that get a gradient; None: no backward pass

    @property
    def changes_weights(self) -> bool:
        return any(name.startswith("weight") for name in self.effects)


def operands(model: torch.nn.Module, inputs: list[Any]) -> dict[str, torch.Tensor]:
    """A call's tensors, as "input[0]" and "weight NAME"."""
    named = leaves(inputs, "input") | {f"weight {name}": each for name, each in model.state_dict().items()}
    return {name: each for name, each in named.items() if isinstance(each, torch.Tensor)}


def written_tensors(
    model: torch.nn.Module, inputs: list[Any], watcher: AbstractContextManager[object]
) -> tuple[str, ...]:
    """Calls the model, and names the operands that it wrote to. Its buffers are put back."""
    before = operands(model, inputs)
    buffers = {f"weight {name}": buffer.clone() for name, buffer in model.named_buffers()}
    versions = {name: tensor._version for name, tensor in before.items()}
    with torch.no_grad(), watcher:
        model(*inputs)
    written = []
    for name, tensor in operands(model, inputs).items():
        # A buffer may also have been replaced by another.
        if before[name]._version != versions[name] or (
            name in buffers and not same_bits(tensor, buffers[name])
        ):
            written.append(name)
            if name in buffers:
                tensor.copy_(buffers[name])
    return tuple(written)


def call(model: torch.nn.Module, inputs: list[Any], plan: CallPlan) -> Leaves:
    """The outputs, the in-place effects and perhaps the gradients. The model's buffers are put back."""
    with torch._C._DisableTorchDispatch():  # what the harness copies is not the model's work
        before = operands(model, inputs) if plan.effects else {}
        saved = {name: before[name].clone() for name in plan.effects if name.startswith("weight")}
    found = (
        leaves(model(*inputs)) if plan.parameters is None else _with_gradients(model, inputs, plan.parameters)
    )
    with torch._C._DisableTorchDispatch():
        after = operands(model, inputs) if plan.effects else {}
        found |= {f"{name} after the call": after[name].clone() for name in plan.effects}
        if saved:  # an output may be a view of a buffer
            found = {name: each.clone() if torch.is_tensor(each) else each for name, each in found.items()}
        for name, values in saved.items():
            after[name].copy_(values)
    return found


def effects_on_inputs(inputs: list[Any], plan: CallPlan) -> Leaves:
    return {
        f"{name} after the call": x for name, x in leaves(inputs, "input").items() if name in plan.effects
    }


def _with_gradients(model: torch.nn.Module, inputs: list[Any], parameters: Collection[str]) -> Leaves:
    """The outputs, and the gradient of every floating-point input and of the named parameters.

    A gradient that is missing counts as zero, which is what it means.
    """
    given = {name: x for name, x in leaves(inputs, "input").items() if torch.is_tensor(x)}
    sources = {name: x.requires_grad_() for name, x in given.items() if x.is_floating_point()}
    state = model.state_dict(keep_vars=True)
    sources |= {name: state[name].requires_grad_() for name in parameters}
    try:
        with torch.enable_grad():
            outputs = leaves(model(*inputs))
            results = {name: y for name, y in outputs.items() if torch.is_tensor(y) and y.requires_grad}
            if not results:
                raise RuntimeError("no output has a gradient. Wrap the kernel in a torch.autograd.Function")
            upstream = [_upstream(y, list(outputs).index(name)) for name, y in results.items()]
            gradients = torch.autograd.grad(
                list(results.values()), list(sources.values()), upstream, materialize_grads=True
            )
    finally:
        for source in given.values():
            source.requires_grad_(False)
    found = {
        f"the gradient of {name}": each.to_dense() for name, each in zip(sources, gradients, strict=True)
    }
    return {name: y.detach() if name in results else y for name, y in outputs.items()} | found


def _upstream(output: torch.Tensor, seed: int) -> torch.Tensor:
    """Multiples of 1/32 up to 2, which every floating-point type holds exactly."""
    with torch._C._DisableTorchDispatch():
        steps = torch.randint(-64, 65, output.shape, generator=torch.Generator().manual_seed(seed))
        return steps.to(output.device, output.dtype) / 32
