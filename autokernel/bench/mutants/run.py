"""Puts the mutants of each family's kernels before the oracle and the harness."""

import contextlib
import multiprocessing
import os
import re
import tempfile
import time
import uuid
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

from autokernel.bench.families import DTYPES, FAMILIES, write_family
from autokernel.bench.mutants import oracle
from autokernel.bench.mutants.edits import mutants_of
from autokernel.codegen.generator import Generator
from autokernel.core.errors import SetupError
from autokernel.core.evaluation import Backend
from autokernel.core.problem import Problem
from autokernel.core.record import Record
from autokernel.harness.evaluate import Harness
from autokernel.runtime.build import BuildError, build

# Regions of a 135M-parameter decoder on 128 tokens, and of one step of its decoding.
_TYPICAL = {
    "rms_norm": {"M": 128, "N": 576},
    "rotary": {"B": 1, "S": 128, "H": 9, "D": 64},
    "softmax": {"M": 1152, "N": 128},
    "matmul": {"M": 128, "K": 576, "N": 576},
    "decode_matmul": {"K": 576, "N": 1536},
    "gated_mlp": {"M": 128, "K": 576, "N": 1536},
    "causal_attention": {"B": 1, "S": 128, "H": 9, "G": 3, "D": 64},
}


class Subject(NamedTuple):
    family: str
    backend: Backend
    dtype: str


class Outcome(Record):
    subject: str
    kind: str  # of the edit, or "original"
    before: str = ""
    after: str = ""
    effect: oracle.Effect
    rejected: bool
    reason: str
    rejected_by_kernelbench: bool


def subjects(families: Sequence[str]) -> list[Subject]:
    """Each family in C++ and in Triton, where the three float types take turns."""
    if unknown := set(families) - set(FAMILIES):
        raise SetupError(f"--family {min(unknown)} is unknown. Use some of: {', '.join(FAMILIES)}.")
    return [
        subject
        for index, name in enumerate(FAMILIES)
        if not families or name in families
        for subject in (Subject(name, "cpp", "float32"), Subject(name, "triton", DTYPES[index % len(DTYPES)]))
    ]


def outcomes(chosen: Sequence[Subject], each: int, seed: int, jobs: int) -> Iterator[list[Outcome]]:
    """One list for each subject."""
    with _own_cache(), ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn")) as pool:
        yield from pool.map(examine, chosen, [each] * len(chosen), [seed] * len(chosen))


def examine(subject: Subject, count: int, seed: int) -> list[Outcome]:
    name = " ".join(subject)
    with tempfile.TemporaryDirectory(prefix="autokernel-") as folder, Harness() as harness:
        path = write_family(Path(folder), subject.family, subject.dtype)
        problem = Problem(folder=path.parent, file=path.name, device="cpu")
        source = Generator(path, subject.backend).source({})
        original = oracle.observe(path, source) if _builds(source) else None
        if original is None or original.outputs is None:
            raise SetupError(f"The generator's kernel for {name} does not run, so it has no mutants.")

        def judge(text: str, seen: oracle.Behaviour, **edit: str) -> Outcome:
            evaluation = harness.evaluate(problem, text, timed=False)
            return Outcome(
                subject=name,
                effect=oracle.effect(seen, original),
                rejected=evaluation.rejected,
                reason=evaluation.reason[:400],
                rejected_by_kernelbench=not seen.passes_kernelbench,
                **edit,
            )

        found = [judge(source, original, kind="original")]
        for kind, before, after, text in mutants_of(source, subject.backend, f"{name} {seed}"):
            if len(found) > count:
                break
            if _builds(text) and (seen := oracle.observe(path, text)):
                found.append(judge(text, seen, kind=kind, before=before, after=after))
        return found


def turnaround_s(families: Sequence[str]) -> dict[str, float]:
    """Seconds to build, check and time new C++ source, for a problem that the harness has met before."""
    seconds = {}
    with _own_cache() as folder, Harness() as harness:
        for name, sizes in _TYPICAL.items():
            if families and name not in families:
                continue
            path = write_family(folder, name, "float32", "tiny", **sizes)
            source = Generator(path, "cpp").source({})
            for _ in range(2):
                unseen = source.replace("using namespace ak;", f"using namespace ak;  // {uuid.uuid4()}")
                start = time.perf_counter()
                evaluation = harness.evaluate(Problem(folder=folder, file=path.name, device="cpu"), unseen)
                seconds[name] = time.perf_counter() - start
                if evaluation.timing is None:
                    raise SetupError(f"The generator's kernel for {name} was not timed: {evaluation.reason}")
    return seconds


@contextlib.contextmanager
def _own_cache() -> Iterator[Path]:
    """Keeps hundreds of libraries out of the user's cache."""
    with (
        tempfile.TemporaryDirectory(prefix="autokernel-") as folder,
        patch.dict(os.environ, XDG_CACHE_HOME=folder),
    ):
        yield Path(folder)


def _builds(candidate: str) -> bool:
    """Compiles its C++, if it has any, once for both workers."""
    try:
        for code in re.findall(r'SOURCE = r"""(.*?)"""', candidate, re.DOTALL):
            build(code)
    except BuildError:
        return False
    return True
