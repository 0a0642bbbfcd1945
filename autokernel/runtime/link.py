"""Flattens a program, and the candidates that it calls, into steps over one set of names."""

import ctypes
import functools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import torch

from . import sizes
from .build import BuildError, build
from .gpu_steps import CudaStep, GpuStep, TritonStep, VaryingCudaStep, device_of, size_names
from .native import address_of
from .program import Buffer, Call, Kernel, Launch, Library, Program, Size, Step


@dataclass(frozen=True)
class NativeStep:
    function: int
    reads: Sequence[str]
    writes: Sequence[str]
    layouts: Sequence[Buffer]  # of the reads, then the writes
    sizes: Sequence[Size]


LinkedStep = NativeStep | Library


@dataclass
class Linked:
    prepare: list[LinkedStep] = field(default_factory=list)
    steps: list[LinkedStep] = field(default_factory=list)


def link(program: Program) -> Linked:
    linked = Linked()
    _inline(program, str, linked)
    # A step that reads nothing, such as one that makes a mask, learns its device from the program's tensors.
    for steps, witnesses in (
        (linked.prepare, program.weights[:1]),
        (linked.steps, [*program.inputs, *program.weights[:1]]),
    ):
        for position, step in enumerate(steps):
            if (
                isinstance(step, Library)
                and isinstance(step.function, GpuStep)
                and not step.function.step.reads
            ):
                steps[position] = Library(step.function, [*step.reads, *witnesses], step.writes)
    return linked


def build_side_by_side(program: Program) -> None:
    """Builds the candidates that it calls, which `link` would do one after another."""
    called = (getattr(step.candidate, "program", None) for step in program.steps if isinstance(step, Call))
    sources = {inner.source for inner in called if isinstance(inner, Program) and inner.source}
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        list(pool.map(build, sources))


@functools.cache
def _load(source: str) -> ctypes.CDLL:
    return ctypes.CDLL(str(build(source)))


def _inline(program: Program, rename: Callable[[str], str], linked: Linked) -> None:
    for steps, target in ((program.prepare, linked.prepare), (program.steps, linked.steps)):
        for position, step in enumerate(steps):
            if isinstance(step, Call):
                _inline_call(step, rename(f"#{position}"), rename, linked)
            else:
                target.append(_link_step(program, step, rename))


def _inline_call(call: Call, prefix: str, rename: Callable[[str], str], linked: Linked) -> None:
    inputs, weights, outputs = (
        [rename(name) for name in names] for names in (call.inputs, call.weights, call.outputs)
    )
    inner = getattr(call.candidate, "program", None)
    if (
        isinstance(inner, Program)
        and getattr(call.candidate.forward, "only_runs_the_program", False)
        and sizes.named_axes(inner.inputs, inner.buffers).keys() <= call.sizes.keys()
    ):
        outer = dict(zip([*inner.inputs, *inner.outputs], [*inputs, *outputs], strict=True))
        outer |= {f"w{position}": name for position, name in enumerate(weights)}
        outer |= {own: rename(name) for own, name in call.sizes.items()}
        _inline(inner, lambda name: outer.get(name, f"{prefix}.{name}"), linked)
    else:
        linked.prepare.append(Library(functools.partial(_instantiate, call.candidate), weights, [prefix]))
        linked.steps.append(Library(_call_module, [prefix, *inputs], outputs))


def _call_module(module: torch.nn.Module, *inputs: torch.Tensor | int) -> object:
    """A problem takes a size that none of its tensors shows as a tensor of that length."""
    return module(
        *(torch.zeros(each, dtype=torch.bool) if isinstance(each, int) else each for each in inputs)
    )


def _instantiate(candidate: type[torch.nn.Module], *weights: torch.Tensor) -> torch.nn.Module:
    with torch.random.fork_rng(devices=[]):  # its initialisers must not move the caller's random stream
        module = candidate().eval().requires_grad_(False)
    if weights:
        module.to(device_of(weights))
    module.load_state_dict({f"w{position}": weight for position, weight in enumerate(weights)})
    return module


def _link_step(program: Program, step: Step, rename: Callable[[str], str]) -> LinkedStep:
    assert not isinstance(step, Call)
    reads, writes = [rename(name) for name in step.reads], [rename(name) for name in step.writes]
    if isinstance(step, Library):
        return Library(step.function, reads, writes)
    if missing := [name for name in (*step.reads, *step.writes) if name not in program.buffers]:
        raise ValueError(f"the program's buffers give no layout for {', '.join(missing)}")
    layouts = [program.buffers[name] for name in (*step.reads, *step.writes)]
    if not isinstance(step, Kernel):
        names = size_names(step, layouts)
        launch: GpuStep
        if isinstance(step, Launch):
            launch = TritonStep(step, layouts)
        else:
            launch = (VaryingCudaStep if names else CudaStep)(step, layouts, program.cuda_source)
        return Library(launch, [*reads, *map(rename, names)], writes)
    outer = functools.partial(sizes.renamed, rename=rename)
    layouts = [sizes.with_sizes(layout, outer) for layout in layouts]
    return NativeStep(_function(program, step), reads, writes, layouts, list(map(outer, step.sizes)))


def _function(program: Program, kernel: Kernel) -> int:
    try:
        return address_of(_load(program.source), kernel.name)
    except AttributeError:
        raise BuildError(f"the source has no AK_STEP({kernel.name})") from None
