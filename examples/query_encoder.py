"""A small text encoder on one short query. Its weights are random, so nothing is downloaded."""

import torch
from torch import nn
from torch.nn import functional

VOCABULARY, TOKENS, WIDTH, HEADS, LAYERS = 8000, 12, 256, 8, 4


class Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.query, self.key, self.value, self.mix = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.expand, self.contract = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)
        self.attention_norm, self.mlp_norm = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        heads = [
            project(hidden).unflatten(-1, (HEADS, -1)).transpose(1, 2)
            for project in (self.query, self.key, self.value)
        ]
        attended = functional.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)
        hidden = self.attention_norm(hidden + self.mix(attended))
        return self.mlp_norm(hidden + self.contract(functional.gelu(self.expand(hidden))))


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.words, self.positions = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(512, WIDTH)
        self.layers = nn.Sequential(*(Layer() for _ in range(LAYERS)))

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        hidden = self.words(tokens) + self.positions(torch.arange(tokens.shape[1], device=tokens.device))
        return functional.normalize(self.layers(hidden).mean(1), dim=-1)


def get_inputs() -> list[torch.Tensor]:
    return [torch.randint(0, VOCABULARY, (1, TOKENS))]
