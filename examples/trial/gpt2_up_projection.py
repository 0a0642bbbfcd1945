"""GPT-2's up projection and GELU, as captured. The weights are random."""

import torch

aten = torch.ops.aten


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.w0 = torch.nn.Parameter(torch.randn((3072,)), requires_grad=False)
        self.w1 = torch.nn.Parameter(torch.randn((768, 3072)) * 0.018, requires_grad=False)

    def forward(self, x0):
        view = aten.view.default(x0, [-1, 768])
        addmm = aten.addmm.default(self.w0, view, self.w1)
        view_1 = aten.view.default(addmm, [1, 128, 3072])
        mul = aten.mul.Tensor(view_1, 0.5)
        pow_1 = aten.pow.Tensor_Scalar(view_1, 3.0)
        mul_1 = aten.mul.Tensor(pow_1, 0.044715)
        add = aten.add.Tensor(view_1, mul_1)
        mul_2 = aten.mul.Tensor(add, 0.7978845608028654)
        tanh = aten.tanh.default(mul_2)
        add_1 = aten.add.Tensor(tanh, 1.0)
        mul_3 = aten.mul.Tensor(mul, add_1)
        return mul_3


def get_inputs():
    return [
        torch.randn((1, 128, 768)),
    ]


def get_init_inputs():
    return []
