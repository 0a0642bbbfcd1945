"""Runs or compiles generated candidates in a worker: a process either interprets Triton or compiles it."""

import torch

from autokernel.backends import triton as backend
from autokernel.capture.model_file import ModelFile, import_file
from autokernel.runtime import Launch, triton_build


class Guest:
    def __init__(self):
        backend.do_without_gpu()

    def run(self, path, state, inputs):
        candidate = import_file(path).ModelNew()
        candidate.load_state_dict(state)
        return candidate(*inputs)

    def run_on_own_inputs(self, path, problem):
        inputs = ModelFile(problem).inputs()
        return [tensor.clone() for tensor in inputs], self.run(path, {}, inputs)

    def build_ahead(self, path, target):
        """Each step's launch as it is built ahead, and whether that has the code of Triton's own launch."""
        triton_build.BUILT_AHEAD = path.with_name("built")
        found = []
        for each in import_file(path).ModelNew().executable.gpu_steps:
            triton_build.build_triton_ahead(each.step, each.dtypes, target)
            built = triton_build.find_built(each.step, each.dtypes, target)
            with backend.compile_only(target):
                tensors = (torch.empty(8, dtype=dtype) for dtype in each.dtypes)
                launched = each.step.kernel[(1,)](*tensors, *[3] * len(each.step.sizes), **each.step.options)
            found.append((tuple(built[1:]), built.cubin == launched.asm["cubin"]))
        return found

    def compile(self, path, target):
        program = import_file(path).ModelNew.program
        with backend.compile_only(target) as kernels:
            for step in (*program.prepare, *program.steps):
                if isinstance(step, Launch):
                    buffers = [program.buffers[name] for name in (*step.reads, *step.writes)]
                    tensors = (torch.empty(8, dtype=buffer.dtype) for buffer in buffers)
                    step.kernel[[1 if isinstance(n, str) else n for n in step.grid]](
                        *tensors, *[3] * len(step.sizes), **step.options
                    )
        return kernels
