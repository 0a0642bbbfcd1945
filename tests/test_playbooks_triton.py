"""Each Triton snippet is a whole candidate: it is interpreted for its values, and compiled for a GPU."""

import os
import re
from pathlib import Path

import pytest
import torch
from torch.nn import functional

from autokernel import playbooks
from autokernel.harness.compare import compare
from autokernel.sandbox.worker import Worker

pytest.importorskip("triton")

CANDIDATES = {
    entry.id.removeprefix("triton/"): source
    for entry in playbooks.entries("triton")
    for source in entry.snippets("python")
}
CANDIDATES["contract"] = re.findall(r"```python\n(.*?)```", playbooks.contract("triton"), re.DOTALL)[0]


def recurrence(a, b):
    states = [b[:, 0]]
    for t in range(1, a.shape[1]):
        states.append(a[:, t] * states[-1] + b[:, t])
    return torch.stack(states, 1)


# The reference, the shapes of its inputs and weights, and their dtype. Half precision needs tensor cores.
CASES = {
    "contract": (lambda x, w: functional.rms_norm(x, w.shape, w, 1e-6), [(32, 100), (100,)], torch.float32),
    "resident-row": (
        lambda x, r, gain, shift: functional.layer_norm(x + r, gain.shape, gain, shift),
        [(30, 200), (30, 200), (200,), (200,)],
        torch.float32,
    ),
    "fused-product": (
        lambda x, gate, up: functional.silu(x @ gate.T) * (x @ up.T),
        [(100, 128), (128, 128), (128, 128)],
        torch.float16,
    ),
    "split-the-depth": (functional.linear, [(1, 2048), (32, 2048)], torch.float32),
    "tensor-descriptors": (functional.linear, [(200, 128), (128, 128)], torch.float16),
    "online-attention": (
        lambda *qkv: functional.scaled_dot_product_attention(*qkv, is_causal=True),
        [(2, 128, 64)] * 3,
        torch.float16,
    ),
    "chunked-scan": (recurrence, [(2, 100)] * 2, torch.float32),
    "reduce-the-product": (
        lambda small, large: (large @ small.T).amax(1).sum(1),
        [(32, 64), (3, 90, 64)],
        torch.float32,
    ),
}


def hosted(interpret):
    path = os.pathsep.join(filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]))
    return Worker(
        "playbook_guest:Snippets", env={**os.environ, "TRITON_INTERPRET": interpret, "PYTHONPATH": path}
    )


@pytest.fixture(scope="module")
def workers():
    with hosted("1") as interpreter, hosted("0") as compiler:
        yield interpreter, compiler


@pytest.mark.parametrize("name", CANDIDATES)
def test_snippet_is_right_and_compiles(workers, tmp_path, name):
    (interpreter, compiler), (reference, shapes, dtype) = workers, CASES[name]
    path, random = tmp_path / "snippet.py", torch.Generator().manual_seed(0)
    path.write_text(CANDIDATES[name])
    tensors = [torch.randn(shape, generator=random).to(dtype) for shape in shapes]
    actual = interpreter.call("run", path, tensors, timeout_s=180)
    assert compare(actual, reference(*tensors), reference(*(each.double() for each in tensors))) is None
    kernels = compiler.call("compile", path, tensors, "sm_90", timeout_s=180)
    assert set(kernels) == {(0, dtype == torch.float16)}
