"""The coders' examples, and the generator's C++ on processors that this machine may not have."""

import platform
import re
import shutil
import subprocess

import pytest
import torch
from generator_cases import CASES, write_problem
from test_generator import assert_computes_the_problem

from autokernel.codegen.generator import Generator
from autokernel.core.problem import Problem
from autokernel.harness.evaluate import Harness
from autokernel.playbooks import contract
from autokernel.runtime import build, memory, stages


@pytest.fixture(scope="module")
def harness():
    with Harness() as harness:
        yield harness


@pytest.mark.parametrize("backend", ["cpp", "triton"])
def test_the_example_in_the_coders_contract_is_accepted(backend, tmp_path, harness):
    body = "return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * self.w0"
    path = write_problem(tmp_path, body, "randn(32, 100)", "self.w0 = nn.Parameter(randn(100))")
    (example,) = re.findall(r"```python\n(.*?)```", contract(backend), re.DOTALL)
    evaluation = harness.evaluate(Problem(folder=tmp_path, file=path.name), example)
    assert evaluation.accepted, evaluation.reason


def cpp_of(name, folder):
    return re.search(
        r'r"""(.*)"""', Generator(write_problem(folder, *CASES[name]), "cpp").source({}), re.DOTALL
    )[1]


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86 compiler")
def test_the_same_source_compiles_to_avx512_fma(tmp_path):
    command = [
        build.find_compiler(),
        *build.FLAGS,
        "-march=skylake-avx512",
        f"-I{build.INCLUDE}",
        "-S",
        "-o-",
        "-xc++",
        "-",
    ]
    assembly = subprocess.run(
        command, input=cpp_of("linear", tmp_path), capture_output=True, text=True, check=True
    )
    assert re.search(r"vfmadd\w+ps.*%zmm", assembly.stdout)


# Runs one step with one thread. The buffers come in on stdin, each after its size, and go out on stdout.
NEON_MAIN = """
#include <stdio.h>
#include <stdlib.h>
#include <dlfcn.h>
int main(int, char** argv) {
  void* buffers[32];
  Index sizes[32], ticket = 0;
  int count = 0, failed = 0;
  for (; fread(&sizes[count], 8, 1, stdin); ++count)
    fread(buffers[count] = malloc(sizes[count]), 1, sizes[count], stdin);
  ((void (*)(const Step&))dlsym(RTLD_DEFAULT, argv[1]))({buffers, nullptr, 0, 1, &ticket, &failed});
  for (int i = 0; i < count; ++i) fwrite(buffers[i], 1, sizes[i], stdout);
}
"""


@pytest.mark.skipif(
    not (shutil.which("aarch64-linux-gnu-g++") and shutil.which("qemu-aarch64")), reason="needs Arm emulation"
)
@pytest.mark.parametrize("name", ["gated", "attention"])
def test_the_same_source_is_right_on_neon(name, tmp_path, monkeypatch):
    flags = [flag for flag in build.FLAGS if "native" not in flag and flag != "-shared"]
    command = [
        "aarch64-linux-gnu-g++",
        *flags,
        "-rdynamic",
        f"-I{build.INCLUDE}",
        "-o",
        tmp_path / "arm",
        "-xc++",
        "-",
    ]
    subprocess.run(
        command, input=cpp_of(name, tmp_path) + NEON_MAIN, text=True, check=True, capture_output=True
    )

    def link_to_emulator(program, step, rename):
        def emulate(*reads):
            layouts = [program.buffers[name] for name in (*step.reads, *step.writes)]
            tensors = [memory.allocate(layout) for layout in layouts]
            for tensor, read in zip(tensors, reads, strict=False):
                tensor.copy_(read)
            blocks = [torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage()) for tensor in tensors]
            request = b"".join(len(block).to_bytes(8, "little") + block.numpy().tobytes() for block in blocks)
            qemu = ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", tmp_path / "arm", step.name]
            reply = bytearray(subprocess.run(qemu, input=request, capture_output=True, check=True).stdout)
            pieces = torch.frombuffer(reply, dtype=torch.uint8).split([len(block) for block in blocks])
            for block, piece in zip(blocks, pieces, strict=True):
                block.copy_(piece)
            return tensors[len(reads) :]

        return stages.Library(emulate, step.reads, step.writes)

    monkeypatch.setattr("autokernel.runtime.link._link_step", link_to_emulator)
    path = write_problem(tmp_path, *CASES[name])
    assert_computes_the_problem(path, Generator(path, "cpp").source({}))
