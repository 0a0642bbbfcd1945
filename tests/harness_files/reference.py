import torch

DYNAMIC_DIMS = {0: {0: "rows"}}


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = torch.nn.Parameter(torch.ones(24))

    def forward(self, x):
        return x.relu() * self.gain


def get_inputs():
    return [torch.rand(8, 24)]
