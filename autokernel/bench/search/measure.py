"""Measures tables for the largest regions of a model, with the C++ back end."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch

from autokernel.backends import machine_code
from autokernel.bench.search.table import Kind, Table, grid, narrowed
from autokernel.bench.search.timing import constants, time_kernels
from autokernel.capture.model_file import import_file
from autokernel.codegen.generator import Generator
from autokernel.core.errors import UnsupportedError
from autokernel.core.evaluation import Evidence
from autokernel.core.knob import Knob
from autokernel.core.problem import Problem
from autokernel.core.profile import Hotspot, Profile
from autokernel.core.progress import Progress
from autokernel.pipeline.setup import require_file
from autokernel.profiling.profile import profile_model
from autokernel.runtime import Program
from autokernel.runtime.build import build
from autokernel.search.traits import traits_of

_FEWEST_KERNELS = 48  # a smaller space needs no search
_LONGEST_CALL_MS = 10  # of the eager region


class Size(NamedTuple):
    regions: int  # of each model
    points: int  # at most, in one grid
    seconds: float  # of timing one table


class _Space(NamedTuple):
    knobs: tuple[Knob, ...]
    points: tuple[int, ...]
    programs: list[Program]  # of each kernel
    kinds: tuple[Kind, ...]


def measure_model(model: Path, folder: Path, size: Size, progress: Progress) -> None:
    """Writes tables into `folder`. What is captured, built or timed already is kept."""
    require_file(model)
    work = folder.resolve() / "work" / model.stem
    if not (saved := work / "profile.json").exists():
        work.mkdir(parents=True, exist_ok=True)
        saved.write_text(profile_model(model.resolve(), work, progress).model_dump_json(), encoding="utf-8")
    profile, found = Profile.model_validate_json(saved.read_bytes()), 0
    for hotspot in sorted(profile.hotspots, key=lambda hotspot: -hotspot.share):
        if found == size.regions or hotspot.grain == "coarse" or hotspot.eager_ms > _LONGEST_CALL_MS:
            continue
        name, kernels = f"{model.stem}-{hotspot.name}-{hotspot.id[:4]}", work / f"kernels-{hotspot.id}"
        if not (file := folder / f"{name}.json").exists():
            with progress.step(f"Building the kernels of {name}"):
                space = _prepare(hotspot.problem, kernels, size.points)
            if space is None:
                continue
            with progress.step(f"Timing {len(space.kinds)} kernels of {name}"):
                table = _table(name, model.stem, profile, hotspot, space, size.seconds)
            file.write_text(table.model_dump_json(exclude_defaults=True) + "\n", encoding="utf-8")
        found += 1


def _prepare(problem: Problem, folder: Path, most_points: int) -> _Space | None:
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

    programs = [import_file(folder / f"kernel{number}.py").ModelNew.program for number in numbers.values()]
    if any(buffer.dtype != torch.float32 for program in programs for buffer in constants(program).values()):
        return None  # random numbers cannot stand in for indices
    with ThreadPoolExecutor(os.cpu_count()) as builders:
        return _Space(knobs, tuple(points), programs, tuple(builders.map(_build, numbers, programs)))


def _build(source: str, program: Program) -> Kind:
    code = machine_code.inspect([build(program.source)])
    # Only whether weights are packed tells cells apart.
    counts = {"launches": len(program.steps), "prepared_bytes": int(bool(program.prepare))}
    evidence = Evidence.model_validate({"backend": "cpp", **counts, **code._asdict()})
    return Kind(evidence=evidence, traits=traits_of(source))


def _table(name: str, model: str, profile: Profile, hotspot: Hotspot, space: _Space, seconds: float) -> Table:
    eager_ms, speedups = time_kernels(hotspot, space.programs, seconds)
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
        speedups=tuple(map(tuple, speedups)),
    )
