import ctypes

import torch

from autokernel.runtime.build import build

SOURCE = """
extern "C" void scale(float* x, float* gain, float* out, int count) {
  for (int i = 0; i < count; ++i) out[i] = (x[i] > 0 ? x[i] : 0) * gain[i % 24];
}
"""
library = ctypes.CDLL(str(build(SOURCE)))


class ModelNew(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("gain", torch.empty(24))

    def forward(self, x):
        x = x.contiguous()
        out = torch.empty_like(x)
        library.scale(*(ctypes.c_void_p(each.data_ptr()) for each in (x, self.gain, out)), x.numel())
        return out
