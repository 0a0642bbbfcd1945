"""Finds Nsight Compute's command line, and reads what it prints. Imports no torch."""

import csv
import math
import os
import re
import shutil
import subprocess
from collections.abc import Mapping
from pathlib import Path

from autokernel.core.errors import SetupError
from autokernel.core.measurement import KernelCounters
from autokernel.core.metrics import METRICS

AS_TABLE = ("--config-file", "off", "--csv", "--page", "raw", "--print-units", "base")
PLAIN_NUMBERS = {"LC_ALL": "C"}
MISSING = (
    "Nsight Compute (ncu) is not installed. It comes with the CUDA toolkit, or from conda-forge as "
    "nsight-compute; put it on PATH."
)
_IMPORT_S = 300


def find_ncu(environment: Mapping[str, str]) -> str | None:
    toolkits = [environment.get("CUDA_HOME") or environment.get("CUDA_PATH") or "/usr/local/cuda"]
    installs = sorted(map(str, Path("/opt/nvidia/nsight-compute").glob("*")), reverse=True)
    folders = [environment.get("PATH", ""), *(f"{toolkit}/bin" for toolkit in toolkits), *installs]
    return shutil.which("ncu", path=os.pathsep.join(folders))


def read_report(report: Path) -> tuple[KernelCounters, ...]:
    """The launches in a .ncu-rep file. That needs no GPU."""
    if not report.is_file():
        raise SetupError(f"{report} is not a file. Give a report that `ncu --set full -o NAME ...` wrote.")
    if (ncu := find_ncu(os.environ)) is None:
        raise SetupError(MISSING)
    try:
        run = subprocess.run(
            [ncu, "--import", report.resolve(), *AS_TABLE],
            env=os.environ | PLAIN_NUMBERS,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_IMPORT_S,
        )
    except subprocess.TimeoutExpired:
        raise SetupError(f"ncu did not read {report} in {_IMPORT_S} s. Profile fewer launches.") from None
    if not (launches := parse_table(run.stdout)):
        said = complaint(run.stdout + run.stderr) or "It holds no launch."
        raise SetupError(
            f"{ncu} cannot read {report}: {said} Give a .ncu-rep of this version or an older one."
        )
    return launches


def parse_table(text: str) -> tuple[KernelCounters, ...]:
    """The raw page has a row of names, one of units and one per launch, among the tool's own messages."""
    rows = csv.DictReader(line for line in text.splitlines() if line.startswith('"'))
    return tuple(
        KernelCounters(
            name=row["Kernel Name"][:200],
            metrics={
                name: value for name in METRICS.values() if (value := _number(row.get(name))) is not None
            },
        )
        for row in rows
        if row.get("Kernel Name")
    )


def complaint(output: str) -> str:
    return " ".join(dict.fromkeys(re.findall(r"==ERROR== *(.*\S)", output)))[:600]


def _number(cell: str | None) -> float | None:
    """None for "n/a". A metric with instances has their count after it."""
    try:
        value = float((cell or "").replace(",", "").partition(" ")[0])
    except ValueError:
        return None
    return value if math.isfinite(value) else None
