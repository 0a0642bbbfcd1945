"""A 3x3 convolution of ResNet-50 with its batch norm and ReLU, as captured. The weights are random."""

import torch

aten = torch.ops.aten


def strided(values, strides):
    return torch.empty_strided(values.shape, strides, dtype=values.dtype).copy_(values)


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("w0", strided(torch.randn((128, 128, 3, 3)) * 0.0295, (1152, 1, 384, 128)))
        self.w1 = torch.nn.Parameter(torch.rand((128,)) + 0.5, requires_grad=False)
        self.w2 = torch.nn.Parameter(torch.randn((128,)), requires_grad=False)
        self.register_buffer("w3", torch.randn((128,)))
        self.register_buffer("w4", torch.rand((128,)) + 0.5)

    def forward(self, x0):
        convolution = aten.convolution.default(x0, self.w0, None, [1, 1], [1, 1], [1, 1], False, [0, 0], 1)
        batch_norm = aten._native_batch_norm_legit_no_training.default(
            convolution, self.w1, self.w2, self.w3, self.w4, 0.1, 1e-05
        )
        batch_norm_out = batch_norm[0]
        relu = aten.relu.default(batch_norm_out)
        return relu


def get_inputs():
    return [
        strided(torch.randn((1, 128, 28, 28)), (100352, 1, 3584, 128)),
    ]


def get_init_inputs():
    return []
