"""Runs a playbook's Triton candidates inside a worker, which is free to patch Triton."""

from autokernel.backends import triton
from autokernel.capture.model_file import import_file


class Snippets:
    def __init__(self):
        triton.do_without_gpu()

    def run(self, path, tensors):
        model = import_file(path).ModelNew()
        count = len(model.program.inputs)
        model.load_state_dict(dict(zip(model.program.weights, tensors[count:], strict=True)))
        return model(*tensors[:count])

    def compile(self, path, tensors, target):
        with triton.compile_only(target) as kernels:
            self.run(path, tensors)
        return [(kernel.spill_bytes, kernel.tensor_cores) for kernel in kernels]
