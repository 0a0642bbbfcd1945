"""Runs or compiles generated candidates in a worker: a process either interprets Triton or compiles it."""

import torch

from autokernel.backends import triton as backend
from autokernel.capture.model_file import ModelFile, import_file
from autokernel.runtime import Launch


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

    def compile(self, path, target):
        program = import_file(path).ModelNew.program
        with backend.compile_only(target) as kernels:
            for step in (*program.prepare, *program.steps):
                if isinstance(step, Launch):
                    buffers = [program.buffers[name] for name in (*step.reads, *step.writes)]
                    step.kernel[step.grid](*(torch.empty(8, dtype=b.dtype) for b in buffers), **step.options)
        return kernels
