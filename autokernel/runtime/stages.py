"""Groups linked steps into stages: each run of kernel steps becomes one native call."""

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch

from . import memory, native, sizes
from .link import LinkedStep, NativeStep
from .program import Buffer, Library

Values = dict[str, Any]
Runner = Callable[[Values], None]

_MOST_TABLES = 64
_MOST_SIZES = 256


class PythonStage:
    def __init__(self, step: Library) -> None:
        self.function, self.reads, self.writes = step.function, step.reads, step.writes

    def bind(self, constants: Values) -> Runner:
        return self._run

    def _run(self, values: Values) -> None:
        results = self.function(*[values[name] for name in self.reads])
        if self.writes:
            values.update(
                zip(self.writes, results if isinstance(results, list | tuple) else [results], strict=True)
            )


class _Sized(NamedTuple):
    """A stage at one choice of sizes and threads."""

    table: native.Table
    scratch_bytes: int
    layouts: list[Buffer]  # the distinct ones
    forms: list[memory.Form]
    allocate: Callable[[], Sequence[torch.Tensor]]  # its results
    arguments: list[Any]  # the steps' sizes that vary


class NativeStage:
    """Kernel steps under one thread team. A buffer that no later stage needs lives in scratch memory."""

    def __init__(
        self, steps: Sequence[NativeStep], defined: Collection[str], needed: Collection[str], long_lived: bool
    ) -> None:
        self._steps, self._long_lived = steps, long_lived
        self._distinct: dict[Buffer, int] = {}
        self._layout_at: dict[str, int] = {}  # each buffer's place among the distinct layouts
        self._lifetimes: dict[str, range] = {}
        for position, step in enumerate(steps):
            for name, layout in _operands(step):
                self._layout_at[name] = self._distinct.setdefault(layout, len(self._distinct))
                self._lifetimes[name] = range(self._lifetimes.get(name, [position])[0], position + 1)
        self._varies = {each: bool(sizes.names_in(sizes.sizes_of(each))) for each in self._distinct}
        self._given = [name for name in self._layout_at if name in defined]
        self._arguments = list(dict.fromkeys(s for step in steps for s in step.sizes if isinstance(s, str)))
        self._size_names = list(dict.fromkeys(name for step in steps for name in _size_names(step)))
        self.reads = [*self._given, *self._size_names]
        self.writes = [name for name in self._layout_at if name not in defined and name in needed]
        # Base 0 is the scratch memory. The sizes that vary follow the buffers.
        self._bases = {name: base for base, name in enumerate([*self._given, *self.writes], start=1)}
        self._sized: dict[tuple[int, ...], _Sized] = {}
        self._tables: dict[tuple[int, ...], tuple[native.Table, int]] = {}
        native.load_team()

    def bind(self, constants: Values) -> Runner:
        """Resolves the addresses of weights once, so that a call pays only for its inputs and outputs."""
        layouts = list(self._distinct)
        held = {
            name: _conform(name, constants[name], layouts[self._layout_at[name]])
            for name in self._given
            if name in constants
        }
        known = [held[name].data_ptr() if name in held else 0 for name in self._bases]
        addresses = native.table([0, *known, *[0] * len(self._arguments)])
        varying = [
            (name, self._bases[name], self._layout_at[name]) for name in self._given if name not in held
        ]
        return functools.partial(self._run, addresses, varying, held)

    def _run(
        self,
        addresses: native.Table,
        varying: list[tuple[str, int, int]],
        _keep_alive: Values,
        values: Values,
    ) -> None:
        key = native.team_size(), *map(values.__getitem__, self._size_names)
        table, scratch_bytes, layouts, forms, allocate, arguments = self._sized.get(key) or self._resolve(key)
        bases = type(addresses).from_buffer_copy(addresses)
        if arguments:
            bases[-len(arguments) :] = arguments
        for name, base, at in varying:
            tensor = values[name]
            if not tensor.is_cpu or (tensor.shape, tensor.stride(), tensor.dtype) != forms[at]:
                tensor = values[name] = _conform(name, tensor, layouts[at])
            bases[base] = tensor.data_ptr()
        results = allocate()
        values.update(zip(self.writes, results, strict=True))
        bases[len(self._given) + 1 : len(self._bases) + 1] = list(map(torch.Tensor.data_ptr, results))
        scratch = memory.borrow_scratch(scratch_bytes)
        bases[0] = scratch.data_ptr()
        native.launch(table, bases, key[0])
        memory.return_scratch(scratch)

    def _resolve(self, key: tuple[int, ...]) -> _Sized:
        threads, known = key[0], dict(zip(self._size_names, key[1:], strict=True))
        layouts = [sizes.at(layout, known) if varies else layout for layout, varies in self._varies.items()]
        exact = list(map(memory.aligned_bytes, layouts))
        # Rounded up to powers of two, so that a growing cache does not need a new plan at each step.
        room = [
            1 << (max(size, memory.ALIGNMENT) - 1).bit_length() if varies else size
            for size, varies in zip(exact, self._varies.values(), strict=True)
        ]
        plan = self._tables.get((threads, *room)) or self._plan(threads, room)
        forms, written = (
            list(map(memory.form_of, layouts)),
            list(map(self._layout_at.__getitem__, self.writes)),
        )
        if self._long_lived:
            allocate = functools.partial(memory.in_one_arena, [layouts[at] for at in written])
        else:
            allocate = functools.partial(memory.allocate_results, [(forms[at], exact[at]) for at in written])
        sized = _Sized(
            *plan,
            layouts,
            forms,
            allocate,
            arguments=[sizes.evaluate(size, known) for size in self._arguments],
        )
        _remember(self._tables, (threads, *room), plan, _MOST_TABLES)
        _remember(self._sized, key, sized, _MOST_SIZES)
        return sized

    def _plan(self, threads: int, room: Sequence[int]) -> tuple[native.Table, int]:
        """The table that team.cpp walks, and the bytes of scratch that it needs."""
        layouts = list(self._distinct)
        scratch = {
            name: room[at] * (threads if layouts[at].per_thread else 1)
            for name, at in self._layout_at.items()
            if name not in self._bases
        }
        offsets, scratch_bytes = memory.plan_offsets(scratch, self._lifetimes)
        slots = {size: base for base, size in enumerate(self._arguments, start=len(self._bases) + 1)}
        entries: list[int] = []
        for step in self._steps:
            entries += [step.function, len(step.layouts), len(step.sizes)]
            for name, layout in _operands(step):
                if name in self._bases:
                    entries += [self._bases[name], 0, 0]
                else:
                    entries += [0, offsets[name], room[self._layout_at[name]] if layout.per_thread else 0]
            for size in step.sizes:
                entries += [slots[size], 0] if isinstance(size, str) else [0, size]
        return native.table([*entries, 0]), scratch_bytes


def _conform(name: str, tensor: torch.Tensor, layout: Buffer) -> torch.Tensor:
    if not tensor.is_cpu:
        raise ValueError(f"{name} is on {tensor.device}, but a C++ step runs on the CPU")
    return memory.conform(name, tensor, layout)


def _remember(cache: dict[Any, Any], key: object, value: object, limit: int) -> None:
    if len(cache) >= limit:
        cache.clear()
    cache[key] = value


def _size_names(step: LinkedStep) -> list[str]:
    if isinstance(step, Library):
        return []
    return sizes.names_in([*step.sizes, *(size for each in step.layouts for size in sizes.sizes_of(each))])


Stage = PythonStage | NativeStage


def make_stages(
    steps: Sequence[LinkedStep], given: Collection[str], results: Collection[str], long_lived: bool = False
) -> list[Stage]:
    """Stages that compute `results` from `given`. `long_lived` results share one block of huge pages."""
    _check_order(steps, given, results)
    last_use = {name: position for position, step in enumerate(steps) for name in (*step.reads, *step.writes)}
    stages: list[Stage] = []
    defined = set(given)
    position = 0
    while position < len(steps):
        step = steps[position]
        if isinstance(step, Library):
            position += 1
            stages.append(PythonStage(step))
        else:
            run = _native_run(steps[position:])
            position += len(run)
            needed = {name for name, last in last_use.items() if last >= position}.union(results)
            stages.append(NativeStage(run, defined, needed, long_lived))
        defined.update(stages[-1].writes)
    return stages


def _operands(step: NativeStep) -> list[tuple[str, Buffer]]:
    return list(zip((*step.reads, *step.writes), step.layouts, strict=True))


def _native_run(steps: Sequence[LinkedStep]) -> list[NativeStep]:
    """The leading kernel steps, up to one that wants a buffer in another layout: that takes a copy."""
    run: list[NativeStep] = []
    seen: dict[str, object] = {}
    for step in steps:
        if isinstance(step, Library):
            break
        wanted = {name: _arrangement(layout) for name, layout in _operands(step)}
        if any(seen.get(name, layout) != layout for name, layout in wanted.items()):
            break
        seen |= wanted
        run.append(step)
    return run


@functools.lru_cache(maxsize=4096)
def _arrangement(layout: Buffer) -> object:
    generic = sizes.at_generic_sizes(layout)
    return generic.shape, memory.placement(generic.shape, memory.strides_of(generic))


def _check_order(steps: Sequence[LinkedStep], given: Collection[str], results: Collection[str]) -> None:
    defined = set(given)
    for step in steps:
        if early := [name for name in step.reads if name not in defined]:
            raise ValueError(f"a step reads {early[0]} before any step writes it")
        if unknown := [name for name in _size_names(step) if name not in given]:
            raise ValueError(f"a step uses the size {unknown[0]}, which no input gives it")
        if fixed := [name for name in step.writes if name in given]:
            raise ValueError(f"a step writes {fixed[0]}, which is an input, a weight or prepared")
        defined.update(step.writes)
    if missing := [name for name in results if name not in defined]:
        raise ValueError(f"no step writes {missing[0]}")
