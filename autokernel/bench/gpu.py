"""The GPU benchmark. Its folder keeps what is finished, so a run that was stopped goes on."""

from collections.abc import Sequence
from pathlib import Path

from autokernel import backends
from autokernel.bench import gpu_kernels, gpu_models
from autokernel.bench.families import FAMILIES, write_family
from autokernel.bench.gpu_kernels import KernelFigure
from autokernel.bench.gpu_models import ModelFigure
from autokernel.core.errors import SetupError
from autokernel.core.evaluation import Backend
from autokernel.core.events import Budget
from autokernel.core.profile import Hardware
from autokernel.core.progress import Progress
from autokernel.core.record import Record, digest
from autokernel.profiling.profile import has_gpu

KERNELS = tuple(name for name, family in FAMILIES.items() if family.memory_bound)
_LANGUAGES: tuple[Backend, ...] = ("triton", "cuda")


class GpuFigures(Record):
    hardware: Hardware
    copy_bytes_per_s: float
    kernels: tuple[KernelFigure, ...]
    models: tuple[ModelFigure, ...]
    geometric_mean: float | None  # of the models' speedups over max-autotune


def bench_gpu(
    folder: Path, only: Sequence[str], tries: int, minutes: float, progress: Progress
) -> GpuFigures:
    """`only` names kernels and models, or "kernels" or "models" for all the usual ones."""
    names = _chosen(only)
    if not has_gpu():
        raise SetupError(
            "This benchmark needs a GPU, and torch finds none. Run autokernel doctor to see why."
        )
    with progress.step("Measuring the copy bandwidth"):
        machine = gpu_kernels.measure_machine("cuda")
    folder = folder.resolve() / digest(machine.hardware.model_dump_json())  # figures belong to one machine
    folder.mkdir(parents=True, exist_ok=True)
    kernels = [
        _kernel(folder, name, language, machine, tries, progress)
        for name in names
        if name in KERNELS
        for language in _LANGUAGES
    ]
    models = [
        gpu_models.bench_model(gpu_models.write_model(folder, name), name, Budget(minutes=minutes), progress)
        for name in names
        if name in gpu_models.MODELS
    ]
    return GpuFigures(
        **machine._asdict(),
        kernels=tuple(kernels),
        models=tuple(models),
        geometric_mean=gpu_models.geometric_mean(models),
    )


def _chosen(only: Sequence[str]) -> list[str]:
    groups = {"kernels": KERNELS, "models": gpu_models.USUAL_MODELS}
    known = [*groups, *KERNELS, *gpu_models.MODELS]
    if unknown := [name for name in only if name not in known]:
        raise SetupError(f"--only {unknown[0]} is unknown. Use any of: {', '.join(known)}.")
    return list(dict.fromkeys(name for word in only or groups for name in groups.get(word, (word,))))


def _kernel(
    folder: Path, name: str, language: Backend, machine: gpu_kernels.Machine, tries: int, progress: Progress
) -> KernelFigure:
    kept = folder / f"{name}_{language}_{tries}.json"
    if kept.is_file():
        return KernelFigure.model_validate_json(kept.read_bytes())
    try:
        backends.require(language, machine.hardware.target)
    except SetupError as error:
        return KernelFigure(name=name, backend=language, failure=str(error))
    with progress.step(f"Tuning and checking {name} in {language}"):
        path = write_family(folder, name, "bfloat16", "large")
        figure = gpu_kernels.bench_kernel(path, name, language, machine, tries)
    if figure.failure is None:
        kept.write_text(figure.model_dump_json(), encoding="utf-8")
    return figure
