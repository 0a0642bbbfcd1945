"""A language model's recorded replies, through the judge, the coder and the real harness."""

from pathlib import Path

import pytest
import torch
from briefs import make_brief

from autokernel.agents.llm_pair import LlmCoder, LlmJudge
from autokernel.agents.roles import Attempt
from autokernel.core.dialogue import Reply
from autokernel.harness.evaluate import Harness

TRIAL = Path(__file__).parents[1] / "examples" / "trial"
# The function's arguments are the inputs, as under --region.
PROBLEM = """

class Model(torch.nn.Module):
    def forward(self, emissions, transitions):
        return log_partition(emissions, transitions)


def get_inputs():
    return [torch.randn(16, 32, 48), torch.randn(48, 48)]
"""


@pytest.mark.skipif(
    torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"), reason="its kernels are for AVX2"
)
def test_a_recorded_run_writes_breaks_and_repairs_a_kernel(tmp_path):
    brief, prompts, tried = make_brief(tmp_path), {}, []
    brief.hotspot.problem.path.write_text(
        (TRIAL / "crf.py").read_text().partition("class Model")[0] + PROBLEM
    )

    def ask(prompt):
        name = f"{len(tried) + 1}-{prompt.role}"
        assert name not in prompts, "a recorded reply was refused"
        prompts[name] = prompt.user
        text = (TRIAL / "crf_run" / f"{name}.txt").read_text()
        return Reply(text=text, dollars=0, input_tokens=0, output_tokens=0)

    with Harness() as harness:
        for _ in range(3):
            parent = tried[-1] if tried else None
            parent = parent and parent.model_copy(update={"advice": LlmJudge(ask).advise(brief, parent)})
            source = LlmCoder(ask).write(brief.model_copy(update={"parent": parent})).source
            eight_lanes = source.replace(
                "#include <immintrin.h>", "#define AK_LANES 8\n#include <immintrin.h>"
            )
            evaluation = harness.evaluate(brief.hotspot.problem, eight_lanes, timed=False)
            tried.append(Attempt(source=source, evaluation=evaluation))

    assert [attempt.evaluation.stage for attempt in tried] == [None, "smoke", None]
    assert "missing loop condition" in prompts["3-judge"]
    assert "inline-assembly block" in prompts["2-coder"]
    assert "keep the break inside it" in prompts["3-coder"]
