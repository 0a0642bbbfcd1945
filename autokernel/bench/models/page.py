"""The figures as Markdown tables and as a plot."""

import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from autokernel.bench.models.figures import FROZEN, ONNX_RUNTIME, ModelFigures, Ratio, geometric_mean
from autokernel.core.errors import SetupError
from autokernel.core.text import decode
from autokernel.harness.baselines import BASELINES
from autokernel.harness.race import EAGER, PATCHED

_DEFAULT, _TUNED = BASELINES
_CONTENDERS = {
    "Eager": EAGER,
    "Compiled": _DEFAULT,
    "Frozen": FROZEN,
    "Tuned": _TUNED,
    "ONNX Runtime": ONNX_RUNTIME,
    "Patched": PATCHED,
}
_BEGIN, _END = "<!-- bench models -->", "<!-- end of bench models -->"
_BLOCK = re.compile(f"^{_BEGIN}$.*?^{_END}$", re.DOTALL | re.MULTILINE)


def markdown(models: Sequence[ModelFigures]) -> str:
    raced = [(model, model.measured) for model in models if model.measured]
    times = _table(
        ("Model", *_CONTENDERS, "Over the best PyTorch", "Over ONNX Runtime"),
        (
            (
                model.name,
                *(_number(found.median_ms(name)) for name in _CONTENDERS.values()),
                *map(_ratio, (found.over_pytorch, found.over_onnx_runtime)),
            )
            for model, found in raced
        ),
    )
    costs = _table(
        (
            *("Model", "Floor ms", "Of the floor's speed", "Time in kernels", "Peak MB of a call (eager)"),
            *("MB held", "Seconds to the first result (compiled)", "Minutes to optimize (search)"),
        ),
        (
            (
                model.name,
                _number(found.floor_ms),
                f"{found.floor_ms / found.race.optimized_ms:.0%}",
                f"{found.native_share:.0%}",
                f"{found.peak_bytes[PATCHED] / 1e6:.1f} ({found.peak_bytes[EAGER] / 1e6:.1f})",
                f"{sum(found.race.extra_bytes.values()) / 1e6:.0f}",
                "{:.1f} ({:.1f})".format(*found.first_result_s) if found.first_result_s else "-",
                f"{_number(model.optimize_minutes, 2)} ({model.search_minutes:.2g})",
            )
            for model, found in raced
        ),
    )
    return "\n\n".join([times, costs, "\n".join(_notes(models))])


def require_block(page: Path) -> str:
    text = decode(page.read_bytes(), str(page)) if page.is_file() else ""
    if not _BLOCK.search(text):
        raise SetupError(f"{page} has no place for the tables. Put the lines {_BEGIN} and {_END} in it.")
    return text


def write_into(page: Path, models: Sequence[ModelFigures]) -> None:
    block = f"{_BEGIN}\n{markdown(models)}\n{_END}"
    page.write_text(_BLOCK.sub(lambda _: block, require_block(page)), encoding="utf-8")


def plot(models: Sequence[ModelFigures], file: Path) -> None:
    from matplotlib.figure import Figure

    raced = {model.name: model.measured for model in models if model.measured}
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    axes = figure.add_subplot(ylabel="Speed, with eager as 1")
    width = 0.85 / len(_CONTENDERS)
    for position, (label, name) in enumerate(_CONTENDERS.items()):
        speeds = [m.race.eager_ms / (m.median_ms(name) or float("nan")) for m in raced.values()]
        axes.bar([group + position * width for group in range(len(raced))], speeds, width, label=label)
    middles = [group + width * (len(_CONTENDERS) - 1) / 2 for group in range(len(raced))]
    axes.set_xticks(middles, list(raced), parse_math=False)
    figure.legend(loc="outside lower center", ncols=len(_CONTENDERS))
    file.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(file, dpi=80)


def _notes(models: Sequence[ModelFigures]) -> Iterator[str]:
    if (mean := geometric_mean(models)) is not None:
        yield f"Geometric mean over the best PyTorch: **{mean:.2f}x**."
    machines = dict.fromkeys(model.hardware for model in models if model.hardware)
    yield from (f"Measured on {each.name} ({each.details}), torch {each.torch_version}." for each in machines)
    for model in models:
        if model.measured is None:
            yield f"No figure for {model.name}: {model.outcome}"
        else:
            yield from (f"{model.name} has no {n}: {why}" for n, why in model.measured.race.skipped.items())


def _table(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (headers, ["---"] * len(headers), *rows))


def _number(value: float | None, digits: int = 3) -> str:
    return "-" if value is None else f"{float(f'{value:.{digits}g}'):g}"


def _ratio(ratio: Ratio | None) -> str:
    return "-" if ratio is None else "{:.2f}x ({:.2f} to {:.2f})".format(ratio[0], *ratio[1])
