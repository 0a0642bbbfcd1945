"""Reads the PyTorch profiler's trace: what ran on the GPU, and which part of the program launched it."""

import bisect
import json
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from torch.profiler import ProfilerActivity, profile, record_function

from autokernel.core.profile import GpuActivity

_MARK = "autokernel "
_ON_DEVICE = ("kernel", "gpu_memcpy", "gpu_memset")
_ON_HOST = ("cuda_runtime", "cuda_driver")


class Launched(NamedTuple):
    """One kernel, copy or fill. Times are in microseconds."""

    start: float
    duration: float
    launch_start: float
    launch_duration: float


def span(label: str) -> record_function:
    """What is launched inside it is listed under `label`. Spans do not nest."""
    return record_function(_MARK + label)


def record_trace(run: Callable[[], object]) -> list[dict[str, Any]]:
    with profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA]) as profiler:
        run()
    with tempfile.TemporaryDirectory(prefix="autokernel-trace-") as folder:
        path = Path(folder, "trace.json")
        profiler.export_chrome_trace(str(path))
        return json.loads(path.read_text(encoding="utf-8", errors="replace"), strict=False)["traceEvents"]


def launches_by_span(events: Sequence[Mapping[str, Any]]) -> dict[str, list[list[Launched]]]:
    """For each label, what each of its spans launched."""
    spans = sorted(
        (event["ts"], event["ts"] + event["dur"], event["name"].removeprefix(_MARK))
        for event in events
        if event.get("cat") == "user_annotation" and event["name"].startswith(_MARK)
    )
    calls = {e["args"].get("correlation"): e for e in events if e.get("cat") in _ON_HOST and "args" in e}
    starts, found = [start for start, _, _ in spans], [list[Launched]() for _ in spans]
    for event in events:
        if event.get("cat") in _ON_DEVICE and (call := calls.get(event["args"]["correlation"])):
            place = bisect.bisect_right(starts, call["ts"]) - 1
            if place >= 0 and call["ts"] <= spans[place][1]:
                found[place].append(Launched(event["ts"], event["dur"], call["ts"], call["dur"]))
    by_label = defaultdict(list)
    for (_, _, label), launches in zip(spans, found, strict=True):
        by_label[label].append(launches)
    return dict(by_label)


def busy_ms(launches: Iterable[Launched]) -> float:
    """Work on several streams at once counts once."""
    total, reached = 0.0, float("-inf")
    for launch in sorted(launches):
        end = launch.start + launch.duration
        total += max(0.0, end - max(reached, launch.start))
        reached = max(reached, end)
    return total / 1e3


def activity(launches: Sequence[Launched], wall_ms: float) -> GpuActivity:
    """`wall_ms` is measured without the profiler, which slows the host and would add to the idle time."""
    calls = {launch.launch_start: launch.launch_duration for launch in launches}
    return GpuActivity(
        launches=len(launches),
        busy_ms=busy_ms(launches),
        launch_ms=sum(calls.values()) / 1e3,
        queue_ms=sum(max(0.0, launch.start - launch.launch_start) for launch in launches) / 1e3,
        idle_share=max(0.0, 1 - busy_ms(launches) / wall_ms),
    )
