"""The region softmax, as captured from a model."""

import torch

aten = torch.ops.aten


class Model(torch.nn.Module):
    def forward(self, x0):
        softmax = aten._softmax.default(x0, -1, False)
        return softmax


def get_inputs():
    return [
        torch.randn((4, 8)),
    ]


def get_init_inputs():
    return []
