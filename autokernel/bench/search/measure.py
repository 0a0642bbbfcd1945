"""Measures tables for the largest regions of a model, with the C++ back end."""

import os
import random
import statistics
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch

from autokernel.backends import machine_code
from autokernel.bench.search.table import Kind, Table, grid, narrowed
from autokernel.capture.model_file import ModelFile, import_file
from autokernel.codegen.generator import Generator
from autokernel.core.errors import UnsupportedError
from autokernel.core.evaluation import Evidence
from autokernel.core.knob import Knob
from autokernel.core.problem import Problem
from autokernel.core.profile import Hotspot, Profile
from autokernel.core.progress import Progress
from autokernel.core.record import Record
from autokernel.harness.compare import leaves
from autokernel.harness.copies import copies_needed, in_turn, joined
from autokernel.harness.timing import interleave
from autokernel.pipeline.setup import require_file
from autokernel.profiling.profile import profile_model
from autokernel.runtime.build import build
from autokernel.search.traits import traits_of

PASSES = 5
_FEWEST_KERNELS = 48  # a smaller space needs no search
_LONGEST_CALL_MS = 10  # of the eager region
_WEIGHT_BYTES = 5 << 20  # for the copies of one kernel's weights; all kernels are loaded at once
_FEWEST_ROUNDS = 3


class Size(NamedTuple):
    regions: int  # of each model
    points: int  # at most, in one grid
    seconds: float  # of timing one table


class _Space(Record):
    knobs: tuple[Knob, ...]
    points: tuple[int, ...]
    kinds: tuple[Kind, ...]  # of each kernel


def measure_model(model: Path, folder: Path, size: Size, progress: Progress) -> None:
    """Writes tables into `folder`. What is captured, built or timed already is kept."""
    require_file(model)
    work = folder / "work" / model.stem
    if not (saved := work / "profile.json").exists():
        work.mkdir(parents=True, exist_ok=True)
        saved.write_text(profile_model(model.resolve(), work, progress).model_dump_json(), encoding="utf-8")
    profile, found = Profile.model_validate_json(saved.read_bytes()), 0
    for hotspot in sorted(profile.hotspots, key=lambda hotspot: -hotspot.share):
        if found == size.regions or hotspot.grain == "coarse" or hotspot.eager_ms > _LONGEST_CALL_MS:
            continue
        name, kernels = f"{model.stem}-{hotspot.name}-{hotspot.id[:4]}", work / f"{hotspot.id}-{size.points}"
        with progress.step(f"Building the kernels of {name}"):
            space = _prepare(hotspot.problem, kernels, size.points)
        found += space is not None
        if space and not (file := folder / f"{name}.json").exists():
            with progress.step(f"Timing {len(space.kinds)} kernels of {name}"):
                table = _table(name, model.stem, profile, hotspot, space, kernels, size.seconds)
            file.write_text(table.model_dump_json(exclude_defaults=True) + "\n", encoding="utf-8")


def _prepare(problem: Problem, folder: Path, most_points: int) -> _Space | None:
    if (saved := folder / "space.json").exists():
        return _Space.model_validate_json(saved.read_bytes())
    try:
        generator = Generator(problem.path, "cpp")
    except UnsupportedError:
        return None
    knobs = narrowed(generator.knobs, most_points)
    numbers: dict[str, int] = {}
    points = [numbers.setdefault(generator.source(choices), len(numbers)) for choices in grid(knobs)]
    if len(numbers) < min(_FEWEST_KERNELS, most_points // 2):
        return None
    folder.mkdir(exist_ok=True)
    for source, number in numbers.items():
        (folder / f"kernel{number}.py").write_text(source, encoding="utf-8")

    def kind_of(source: str, candidate: Any) -> Kind:
        code, program = machine_code.inspect([build(candidate.program.source)]), candidate.program
        # Only whether weights are packed tells cells apart.
        counts = {"launches": len(program.steps), "prepared_bytes": int(bool(program.prepare))}
        evidence = Evidence.model_validate({"backend": "cpp", **counts, **code._asdict()})
        return Kind(evidence=evidence, traits=traits_of(source))

    with ThreadPoolExecutor(os.cpu_count()) as builders:
        kinds = tuple(builders.map(kind_of, numbers, _load(folder, len(numbers))))
    space = _Space(knobs=knobs, points=tuple(points), kinds=kinds)
    saved.write_text(space.model_dump_json(), encoding="utf-8")
    return space


def _load(folder: Path, count: int) -> list[Any]:
    return [import_file(folder / f"kernel{number}.py").ModelNew for number in range(count)]


def _table(
    name: str, model: str, profile: Profile, hotspot: Hotspot, space: _Space, folder: Path, seconds: float
) -> Table:
    candidates, deadline = _load(folder, len(space.kinds)), time.monotonic() + seconds
    passes = [
        _time_pass(hotspot.problem, candidates, (deadline - time.monotonic()) / (PASSES - done))
        for done in range(PASSES)
    ]
    # One eager call among hundreds is a noisy yardstick, so passes are compared by their typical kernel.
    typical = [statistics.median(ms for ms in times if ms) for _, times in passes]
    kernel_ms, eager_ms = statistics.median(typical), statistics.median(eager for eager, _ in passes)
    speedups = tuple(
        tuple(ms and round(eager_ms / kernel_ms * usual / ms, 3) for ms in times)
        for usual, (_, times) in zip(typical, passes, strict=True)
    )
    kinds = tuple(dict.fromkeys(space.kinds))
    portable = {"problem": Problem(folder=Path(), file=f"{name}.py"), "occurrences": (), "source_lines": ()}
    return Table(
        name=name,
        model=model,
        hardware=profile.hardware,
        ceilings=profile.ceilings,
        hotspot=hotspot.model_copy(update={**portable, "eager_ms": eager_ms}),
        problem=hotspot.problem.path.read_text(encoding="utf-8"),
        knobs=space.knobs,
        kinds=kinds,
        points=space.points,
        kind_of=tuple(map(kinds.index, space.kinds)),
        speedups=speedups,
    )


@torch.no_grad()
def _time_pass(problem: Problem, candidates: Sequence[Any], seconds: float) -> tuple[float, list[float]]:
    """Eager's milliseconds and each kernel's, 0 for a wrong one.

    Each pass packs the weights afresh and takes another order. The kernels take turns, one call at a time,
    so drift strikes them alike and each finds its weights cold.
    """
    deadline, file = time.monotonic() + seconds, ModelFile(problem.path)
    reference, inputs = file.build(), file.inputs()
    state, expected = reference.state_dict(), list(leaves(reference(*inputs)).values())
    weight_bytes = sum(weight.nbytes for weight in state.values())
    copies = copies_needed(weight_bytes, problem.working_set_bytes)
    copies = max(1, min(copies, _WEIGHT_BYTES // max(1, weight_bytes)))
    sides: dict[str, Callable[..., Any]] = {"eager": in_turn([file.build() for _ in range(copies)])}
    for number in random.sample(range(len(candidates)), len(candidates)):
        side = joined(candidates[number], state, copies, len(inputs), len(expected))
        if all(map(_is_close, leaves(side(*inputs)).values(), expected)):
            sides[str(number)] = side
    samples = interleave(
        {name: lambda side=side: side(*inputs) for name, side in sides.items()},  # type: ignore[misc]
        seconds=deadline - time.monotonic(),
        min_rounds=_FEWEST_ROUNDS,
    )
    paces = [statistics.median(round_ms) for round_ms in zip(*samples.values(), strict=True)]
    steady = {
        name: statistics.median(ms / pace for ms, pace in zip(times, paces, strict=True))
        for name, times in samples.items()
    }
    unit_ms = statistics.median(paces) / copies
    return steady["eager"] * unit_ms, [steady.get(str(n), 0.0) * unit_ms for n in range(len(candidates))]


def _is_close(actual: torch.Tensor, expected: torch.Tensor) -> bool:
    return torch.allclose(actual, expected, rtol=1e-3, atol=1e-3 * float(expected.abs().max()))
