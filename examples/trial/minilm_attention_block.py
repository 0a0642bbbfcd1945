"""The attention block of MiniLM on a 16-token query, as captured. The weights are random."""

import torch

aten = torch.ops.aten


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.w0 = torch.nn.Parameter(torch.randn((384,)), requires_grad=False)
        self.w1 = torch.nn.Parameter(torch.randn((384, 384)) * 0.051, requires_grad=False)
        self.w2 = torch.nn.Parameter(torch.randn((384,)), requires_grad=False)
        self.w3 = torch.nn.Parameter(torch.randn((384, 384)) * 0.051, requires_grad=False)
        self.w4 = torch.nn.Parameter(torch.randn((384,)), requires_grad=False)
        self.w5 = torch.nn.Parameter(torch.randn((384, 384)) * 0.051, requires_grad=False)
        self.w6 = torch.nn.Parameter(torch.randn((384,)), requires_grad=False)
        self.w7 = torch.nn.Parameter(torch.randn((384, 384)) * 0.051, requires_grad=False)

    def forward(self, x0):
        view = aten.view.default(x0, [16, 384])
        t = aten.t.default(self.w1)
        addmm = aten.addmm.default(self.w0, view, t)
        t_1 = aten.t.default(self.w3)
        addmm_1 = aten.addmm.default(self.w2, view, t_1)
        t_2 = aten.t.default(self.w5)
        addmm_2 = aten.addmm.default(self.w4, view, t_2)
        view_1 = aten.view.default(addmm, [1, 16, 384])
        view_2 = aten.view.default(view_1, [1, 16, -1, 32])
        transpose = aten.transpose.int(view_2, 1, 2)
        view_3 = aten.view.default(addmm_1, [1, 16, 384])
        view_4 = aten.view.default(view_3, [1, 16, -1, 32])
        transpose_1 = aten.transpose.int(view_4, 1, 2)
        view_5 = aten.view.default(addmm_2, [1, 16, 384])
        view_6 = aten.view.default(view_5, [1, 16, -1, 32])
        transpose_2 = aten.transpose.int(view_6, 1, 2)
        attention = aten._scaled_dot_product_flash_attention_for_cpu.default(
            transpose, transpose_1, transpose_2, scale=0.1767766952966369
        )
        attention_out = attention[0]
        transpose_3 = aten.transpose.int(attention_out, 1, 2)
        view_7 = aten.view.default(transpose_3, [1, 16, -1])
        view_8 = aten.view.default(view_7, [16, 384])
        t_3 = aten.t.default(self.w7)
        addmm_3 = aten.addmm.default(self.w6, view_8, t_3)
        view_9 = aten.view.default(addmm_3, [1, 16, 384])
        add = aten.add.Tensor(view_9, x0)
        return add


def get_inputs():
    return [
        torch.randn((1, 16, 384)),
    ]


def get_init_inputs():
    return []
