import re
from typing import get_args

import pytest
import torch
from cuda_emulator import emulated, needs_nvcc
from cuda_snippets import HOPPER_ONLY, PORTABLE, assert_snippet_is_right
from generator_cases import write_problem
from test_cuda_generator import assert_passes

from autokernel import playbooks
from autokernel.playbooks.entry import Tier
from autokernel.runtime.cuda_build import build_cuda

pytestmark = needs_nvcc
ENTRIES = playbooks.entries("cuda")
EVERY_SNIPPET = "\n".join(snippet for entry in ENTRIES for snippet in entry.snippets("cuda"))


def test_every_snippet_compiles_with_no_warning_and_no_spill():
    assert {entry.tier for entry in ENTRIES} == set(get_args(Tier))
    binary = build_cuda(EVERY_SNIPPET, "sm_90")
    assert set(binary.kernels) == {*PORTABLE, *HOPPER_ONLY}
    assert not re.search(r"warning|Performance Loss|[1-9]\d* bytes (stack|spill)", binary.report)


@pytest.mark.parametrize("name", PORTABLE)
def test_a_snippet_stands_alone_and_is_right_in_the_emulator(name):
    (snippet,) = [
        text for entry in ENTRIES for text in entry.snippets("cuda") if re.search(rf"\s{name}\(", text)
    ]
    with emulated():
        assert_snippet_is_right(name, snippet, "cpu")


@pytest.mark.gpu
@pytest.mark.parametrize("name", [*PORTABLE, *HOPPER_ONLY])
def test_a_snippet_is_right_on_hopper(name):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs sm_90")
    assert_snippet_is_right(name, EVERY_SNIPPET, "cuda")


def test_the_example_in_the_coders_contract_is_right(tmp_path):
    body = "return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * self.w0"
    path = write_problem(tmp_path, body, "randn(32, 100)", "self.w0 = nn.Parameter(randn(100))")
    (example,) = re.findall(r"```python\n(import torch\n.*?)```", playbooks.contract("cuda"), re.DOTALL)
    assert_passes(path, example, every_case=True)
    assert list(build_cuda(re.search(r'r"""(.*)"""', example, re.DOTALL)[1], "sm_90").kernels) == [
        "normalise"
    ]
