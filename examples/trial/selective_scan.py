"""Mamba's selective scan, as a loop."""

import torch
import torch.nn.functional as F


def selective_scan(u, delta, A, B, C, D, z):
    """u, delta, z: (batch, length, channels); A: (channels, state); B, C: (batch, length, state)."""
    delta = F.softplus(delta)
    state = u.new_zeros(u.shape[0], u.shape[2], A.shape[1])
    outputs = []
    for t in range(u.shape[1]):
        step = delta[:, t, :, None]
        state = torch.exp(step * A) * state + step * B[:, t, None, :] * u[:, t, :, None]
        outputs.append((state * C[:, t, None, :]).sum(-1))
    return (torch.stack(outputs, 1) + u * D) * F.silu(z)


class Model(torch.nn.Module):
    def __init__(self, channels=768, state=16):
        super().__init__()
        self.A_log = torch.nn.Parameter(torch.log(torch.arange(1.0, state + 1)).repeat(channels, 1))
        self.D = torch.nn.Parameter(torch.ones(channels))

    def forward(self, u, delta, B, C, z):
        return selective_scan(u, delta, -torch.exp(self.A_log), B, C, self.D, z)


def get_inputs():
    wide, narrow = (1, 64, 768), (1, 64, 16)
    return [
        torch.randn(wide),
        torch.randn(wide) - 3,
        torch.randn(narrow),
        torch.randn(narrow),
        torch.randn(wide),
    ]
