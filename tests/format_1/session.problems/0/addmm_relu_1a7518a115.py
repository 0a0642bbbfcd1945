"""The region addmm_relu, as captured from a model."""

import torch

aten = torch.ops.aten


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.w0 = torch.nn.Parameter(torch.randn((8,)), requires_grad=False)
        self.w1 = torch.nn.Parameter(torch.randn((8, 8)) * 0.354, requires_grad=False)

    def forward(self, x0):
        t = aten.t.default(self.w1)
        addmm = aten.addmm.default(self.w0, x0, t)
        relu = aten.relu.default(addmm)
        return relu


def get_inputs():
    return [
        torch.randn((4, 8)),
    ]


def get_init_inputs():
    return []
