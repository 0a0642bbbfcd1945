"""The whole models of the GPU benchmark, in plain PyTorch with random weights."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional


@dataclass(frozen=True)
class Sizes:
    layers: int
    width: int
    hidden: int
    heads: int
    batch: int
    tokens: int  # of a decoder's cache too, and of an image's side in patches
    vocabulary: int  # or classes
    key_heads: int = 0


class RmsNorm(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x: Tensor) -> Tensor:
        wide = x.float()
        return self.weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-5)).to(x.dtype)


class DecoderLayer(nn.Module):
    keys: Tensor
    values: Tensor

    def __init__(self, sizes: Sizes, cached: bool) -> None:
        super().__init__()
        width, self.depth = sizes.width, sizes.width // sizes.heads
        self.attention_norm, self.mlp_norm = RmsNorm(width), RmsNorm(width)
        self.query, self.mix = (nn.Linear(width, width, bias=False) for _ in range(2))
        self.key, self.value = (nn.Linear(width, sizes.key_heads * self.depth, bias=False) for _ in range(2))
        self.gate, self.up = (nn.Linear(width, sizes.hidden, bias=False) for _ in range(2))
        self.down = nn.Linear(sizes.hidden, width, bias=False)
        for name in ("keys", "values") if cached else ():
            self.register_buffer(name, torch.randn(sizes.batch, sizes.key_heads, sizes.tokens, self.depth))

    def forward(
        self, x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor, visible: Tensor | None
    ) -> Tensor:
        normed = self.attention_norm(x)
        q, k, v = (_heads(project(normed), self.depth) for project in (self.query, self.key, self.value))
        q, k = _rotated(q, cos, sin), _rotated(k, cos, sin)
        if visible is None:
            mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        else:
            keys, values = self.keys.index_copy_(2, positions, k), self.values.index_copy_(2, positions, v)
            # A group's heads as rows: with a mask, enable_gqa would give the baselines a slow kernel.
            rows = q.reshape(*k.shape[:2], -1, self.depth)
            mixed = functional.scaled_dot_product_attention(rows, keys, values, visible).reshape(q.shape)
        x = x + self.mix(mixed.transpose(1, 2).flatten(2))
        normed = self.mlp_norm(x)
        return x + self.down(functional.silu(self.gate(normed)) * self.up(normed))


class Prefill(nn.Module):
    """A Llama-style decoder that reads a prompt, and gives the next token's logits."""

    cached = False

    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.length, self.depth = sizes.tokens, sizes.width // sizes.heads
        self.words = nn.Embedding(sizes.vocabulary, sizes.width)
        self.layers = nn.ModuleList(DecoderLayer(sizes, self.cached) for _ in range(sizes.layers))
        self.norm, self.head = RmsNorm(sizes.width), nn.Linear(sizes.width, sizes.vocabulary, bias=False)

    def forward(self, tokens: Tensor, positions: Tensor | None = None) -> Tensor:
        x, places = self.words(tokens), torch.arange(self.length, device=tokens.device)
        visible = None if positions is None else places <= positions[:, None]
        positions = places if positions is None else positions
        rates = 500000 ** (-torch.arange(0, self.depth, 2, device=x.device) / self.depth)
        angles = torch.outer(positions, rates).repeat(1, 2)
        cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
        for layer in self.layers:
            x = layer(x, cos, sin, positions, visible)
        return self.head(self.norm(x[:, -1]))

    @staticmethod
    def inputs(sizes: Sizes) -> list[Tensor]:
        return [torch.randint(sizes.vocabulary, (sizes.batch, sizes.tokens))]


class Decode(Prefill):
    """One step of the same decoder, with a static cache that is nearly full."""

    cached = True

    @staticmethod
    def inputs(sizes: Sizes) -> list[Tensor]:
        position = torch.randint(sizes.tokens * 7 // 8, sizes.tokens, (1,))
        return [torch.randint(sizes.vocabulary, (sizes.batch, 1)), position]


class EncoderLayer(nn.Module):
    def __init__(self, sizes: Sizes, norm_first: bool) -> None:
        super().__init__()
        width, self.depth, self.norm_first = sizes.width, sizes.width // sizes.heads, norm_first
        self.query, self.key, self.value, self.mix = (nn.Linear(width, width) for _ in range(4))
        self.up, self.down = nn.Linear(width, sizes.hidden), nn.Linear(sizes.hidden, width)
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)

    def forward(self, x: Tensor, visible: Tensor | None = None) -> Tensor:
        if self.norm_first:
            x = x + self._attend(self.attention_norm(x), visible)
            return x + self.down(functional.gelu(self.up(self.mlp_norm(x))))
        x = self.attention_norm(x + self._attend(x, visible))
        return self.mlp_norm(x + self.down(functional.gelu(self.up(x))))

    def _attend(self, x: Tensor, visible: Tensor | None) -> Tensor:
        q, k, v = (_heads(project(x), self.depth) for project in (self.query, self.key, self.value))
        return self.mix(functional.scaled_dot_product_attention(q, k, v, visible).transpose(1, 2).flatten(2))


class Bert(nn.Module):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.words, self.norm = nn.Embedding(sizes.vocabulary, sizes.width), nn.LayerNorm(sizes.width)
        self.places = nn.Parameter(torch.randn(sizes.tokens, sizes.width))
        self.layers = nn.ModuleList(EncoderLayer(sizes, norm_first=False) for _ in range(sizes.layers))

    def forward(self, tokens: Tensor, present: Tensor) -> Tensor:
        x = self.norm(self.words(tokens) + self.places)
        for layer in self.layers:
            x = layer(x, present[:, None, None])
        return x

    @staticmethod
    def inputs(sizes: Sizes) -> list[Tensor]:
        lengths = torch.randint(sizes.tokens // 2, sizes.tokens + 1, (sizes.batch, 1))
        return [*Prefill.inputs(sizes), torch.arange(sizes.tokens) < lengths]


class Vit(nn.Module):
    PATCH = 16

    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.patches = nn.Conv2d(3, sizes.width, self.PATCH, stride=self.PATCH)
        self.summary = nn.Parameter(torch.randn(1, 1, sizes.width))
        self.places = nn.Parameter(torch.randn(sizes.tokens**2 + 1, sizes.width))
        self.layers = nn.Sequential(*(EncoderLayer(sizes, norm_first=True) for _ in range(sizes.layers)))
        self.norm, self.head = nn.LayerNorm(sizes.width), nn.Linear(sizes.width, sizes.vocabulary)

    def forward(self, images: Tensor) -> Tensor:
        x = self.patches(images).flatten(2).transpose(1, 2)
        x = torch.cat([self.summary.expand(len(x), -1, -1), x], 1) + self.places
        return self.head(self.norm(self.layers(x)[:, 0]))

    @staticmethod
    def inputs(sizes: Sizes) -> list[Tensor]:
        side = sizes.tokens * Vit.PATCH
        return [torch.randn(sizes.batch, 3, side, side)]


def build(network: type[nn.Module], sizes: Sizes) -> nn.Module:
    """In bfloat16, and on the GPU if there is one: 8B weights would take minutes to draw on the host."""
    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.bfloat16)
    try:
        with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
            return network(sizes)
    finally:
        torch.set_default_dtype(before)


def _heads(x: Tensor, depth: int) -> Tensor:
    return x.unflatten(-1, (-1, depth)).transpose(1, 2)


def _rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin
