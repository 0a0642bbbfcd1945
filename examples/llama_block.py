"""One block of a Llama-style decoder on a short prompt. Its weights are random, so nothing is downloaded."""

import torch
from torch import nn
from torch.nn import functional

TOKENS, WIDTH, HIDDEN, HEADS, KEY_HEADS = 32, 512, 1536, 8, 2
HEAD_WIDTH = WIDTH // HEADS


class RmsNorm(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(WIDTH))

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        wide = hidden.float()
        return self.weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-5)).to(hidden.dtype)


def rotated(heads: torch.Tensor) -> torch.Tensor:
    rates = 10000 ** (-torch.arange(0, HEAD_WIDTH, 2, device=heads.device) / HEAD_WIDTH)
    angles = torch.outer(torch.arange(heads.shape[2], device=heads.device), rates).repeat(1, 2)
    first, second = heads.chunk(2, -1)
    cos, sin = angles.cos().to(heads.dtype), angles.sin().to(heads.dtype)
    return heads * cos + torch.cat([-second, first], -1) * sin


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = RmsNorm(), RmsNorm()
        self.query, self.mix = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(2))
        self.key, self.value = (nn.Linear(WIDTH, KEY_HEADS * HEAD_WIDTH, bias=False) for _ in range(2))
        self.gate, self.up = (nn.Linear(WIDTH, HIDDEN, bias=False) for _ in range(2))
        self.down = nn.Linear(HIDDEN, WIDTH, bias=False)

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        normed = self.attention_norm(hidden)
        query, key, value = (
            project(normed).unflatten(-1, (-1, HEAD_WIDTH)).transpose(1, 2)
            for project in (self.query, self.key, self.value)
        )
        attended = functional.scaled_dot_product_attention(
            rotated(query), rotated(key), value, is_causal=True, enable_gqa=True
        )
        hidden = hidden + self.mix(attended.transpose(1, 2).flatten(2))
        normed = self.mlp_norm(hidden)
        return hidden + self.down(functional.silu(self.gate(normed)) * self.up(normed))


def get_inputs() -> list[torch.Tensor]:
    return [torch.randn(1, TOKENS, WIDTH)]
