"""The log partition function of a linear-chain CRF."""

import torch


def log_partition(emissions, transitions):
    """emissions: (batch, length, tags); transitions: (from, to)."""
    alpha = emissions[:, 0]
    for t in range(1, emissions.shape[1]):
        alpha = torch.logsumexp(alpha[:, :, None] + transitions, dim=1) + emissions[:, t]
    return torch.logsumexp(alpha, dim=1)


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.transitions = torch.nn.Parameter(torch.randn(48, 48))

    def forward(self, emissions):
        return log_partition(emissions, self.transitions)


def get_inputs():
    return [torch.randn(16, 32, 48)]
