"""Runs a candidate once under NVIDIA's compute-sanitizer, which sees what guard zones cannot."""

import os
import re
import shutil
import tempfile
from pathlib import Path
from typing import Any

from autokernel.core.errors import SetupError
from autokernel.harness.candidate import Candidate, FaultError, Source
from autokernel.harness.protocol import Job

_FINDING = re.compile(r"^=+ (Invalid __\w+__ .*(?:\n=+ {2,}(?!Saved|Host).*){0,4})", re.MULTILINE)


def find_sanitizer() -> str | None:
    toolkit = Path(os.environ.get("CUDA_HOME") or "/usr/local/cuda", "bin")
    return shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path=toolkit)


def sanitize(tool: str, source: Source, job: Job, inputs: list[Any], seconds: float) -> str | None:
    """Raises FaultError for an invalid access. Returns a warning if the tool could not do its job."""
    trouble = None
    with tempfile.TemporaryDirectory(prefix="autokernel-") as folder:
        log = Path(folder, "memcheck.log")
        with Candidate(
            source,
            interpret=job.device == "cpu",
            prefix=[tool, "--tool", "memcheck", "--report-api-errors", "no", "--log-file", str(log)],
            writable=[Path(folder)],
            env={"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"},  # or all tensors would share a few allocations
            projects=[job.reference.parent],
        ) as candidate:
            try:
                candidate.load(job, seconds)
                candidate.ask("run_plainly", inputs, seconds=seconds)
            except (FaultError, SetupError) as error:
                trouble = f"compute-sanitizer could not check it: {str(error)[:300]}"
        report = log.read_text(errors="replace") if log.is_file() else ""
    if finding := _FINDING.search(report):
        raise FaultError(re.sub(r"\s*\n=+\s*", " ", finding[1]))
    return trouble
