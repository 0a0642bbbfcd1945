"""From the prompt to an applied patch, through the command line and the real OpenAI client."""

import json
import os
import subprocess
import sys

import pytest
from loopback_llm import LoopbackLlm
from quick_race import WITHOUT_AUTOTUNING

KEY = "sk-test-0123456789abcdef"

# The generator cannot write a sort, and PyTorch's general one is many times slower than a swap. So the
# LLM's kernel is the only way to win, and wins on a busy machine too.
MODEL = """\
import torch


class Model(torch.nn.Module):
    def forward(self, pairs):
        return pairs.sort(dim=1).values


def get_inputs():
    return [torch.randn(100_000, 2)]
"""

RIGHT = '''\
# Swap each pair that is out of order.
from autokernel.runtime import Buffer, Kernel, Program, ProgramModule

SOURCE = """
#include "ak/step.h"
AK_STEP(order_pairs) {
  const float* x = step.buffer<float>(0);
  float* y = step.buffer<float>(1);
  ak::for_each<ak::even>(step, step.sizes[0], [&](ak::Index i) {
    float a = x[2 * i], b = x[2 * i + 1];
    bool swap = a > b || a != a;
    y[2 * i] = swap ? b : a;
    y[2 * i + 1] = swap ? a : b;
  });
}
"""


class ModelNew(ProgramModule):
    program = Program(
        inputs=["x"],
        outputs=["y"],
        steps=[Kernel("order_pairs", reads=["x"], writes=["y"], sizes=[100_000])],
        buffers={"x": Buffer((100_000, 2)), "y": Buffer((100_000, 2))},
        source=SOURCE,
    )
'''
WRONG = RIGHT.replace("a > b", "a < b")
REMEDY = "Swap when the first is the greater."

USE_PATCHED_MODEL = """\
import sys
sys.modules["autokernel"] = None
import torch
from model import Model

pairs = torch.randn(100_000, 2)
model = Model().eval()
with torch.no_grad():
    assert torch.equal(model(pairs), pairs.sort(dim=1).values)
    with torch.profiler.profile() as profile:
        model(pairs)
assert "aten::sort" not in {event.name for event in profile.events()}
"""


def script(request):
    if request.system.startswith("You are the judge"):
        assert "differs in" in request.user
        return json.dumps({"finding": "The pairs come out in falling order.", "remedy": REMEDY})
    return f"This is 100x faster.\n```python\n{RIGHT if REMEDY in request.user else WRONG}```"


def test_repaired_kernel_reaches_the_patched_model(tmp_path):
    def run(*command, **env):
        done = subprocess.run(command, cwd=tmp_path, env=os.environ | env, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        assert KEY not in done.stdout + done.stderr
        return done.stdout

    autokernel = (sys.executable, "-m", "autokernel")
    (tmp_path / "model.py").write_text(MODEL + WITHOUT_AUTOTUNING)
    run("git", "init")
    with LoopbackLlm(script) as server:
        flags = ["--llm", "openai/gpt-4o-mini", "--api-base", server.api_base(), "--candidates", "2"]
        run(*autokernel, "optimize", "model.py", "--session", "session", *flags, OPENAI_API_KEY=KEY)

    first, judged, repaired = server.requests
    assert "sort" in first.user
    assert all(line in judged.user and line in repaired.user for line in WRONG.splitlines())
    assert {request.key for request in server.requests} == {KEY}

    status = json.loads(run(*autokernel, "status", "session", "--json"))
    [hotspot] = status["hotspots"]
    assert (hotspot["candidates"], hotspot["correct"]) == (2, 1)
    assert status["spent"]["dollars"] == pytest.approx(3 * (1000 * 0.15 + 200 * 0.6) / 1e6)

    run(*autokernel, "export", "session", "--patch", "fast.patch")
    assert "a > b" in (tmp_path / "fast.patch").read_text()
    run("git", "apply", "fast.patch")
    run(sys.executable, "-c", USE_PATCHED_MODEL, AUTOKERNEL_STRICT="1")
    assert not any(KEY.encode() in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
