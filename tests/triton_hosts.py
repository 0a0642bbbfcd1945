"""Workers that interpret or compile Triton candidates."""

import os
from pathlib import Path

import pytest

from autokernel.core.record import digest
from autokernel.sandbox.worker import Worker


def hosted(interpret):
    pytest.importorskip("triton")
    path = os.pathsep.join(filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]))
    env = {**os.environ, "TRITON_INTERPRET": interpret, "PYTHONPATH": path}
    with Worker("triton_guest:Guest", env=env) as worker:

        def call(method, problem, source, *args):
            candidate = problem.with_name(f"candidate_{digest(source)}.py")
            candidate.write_text(source)
            return worker.call(method, candidate, *args, timeout_s=300)

        yield call
