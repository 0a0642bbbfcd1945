"""Small models with the structures that capture has to handle, and ways to run what it gives."""

import math
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch import nn

from autokernel.capture.entries import Entries
from autokernel.capture.graphs import capture_entries

WIDTH, HEADS, LENGTH = 16, 4, 6


def capture_module(model, *inputs, for_gpu=False):
    """The graphs of one call at fixed shapes, and the notes on what was left out."""
    torch._dynamo.reset()
    file = SimpleNamespace(
        keywords=(),
        inputs=lambda: [item.clone() if isinstance(item, torch.Tensor) else item for item in inputs],
        run=torch.no_grad()(lambda model, inputs: model(*inputs)),
    )
    graphs, notes, _ = capture_entries(file, model.eval(), Entries({}, []), for_gpu)
    return graphs, notes


def split_heads(x):
    return x.view(x.shape[0], LENGTH, -1, WIDTH // HEADS).transpose(1, 2)


class PostNormLayer(nn.Module):
    """Attention and GELU are both spelled out."""

    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 40), nn.Linear(40, WIDTH)
        self.first_norm, self.second_norm = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.dropout = nn.Dropout()

    def forward(self, x, mask):
        q, k, v = map(split_heads, self.qkv(x).split(WIDTH, -1))
        mixed = self.dropout((q @ k.mT / 2 + mask).softmax(-1)) @ v
        x = self.first_norm(x + self.dropout(self.out(mixed.transpose(1, 2).flatten(2))))
        h = self.up(x)
        h = 0.5 * h * (1 + torch.tanh(math.sqrt(2 / math.pi) * (h + 0.044715 * h**3)))
        return self.second_norm(x + self.down(h))


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(50, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.layers = nn.ModuleList(PostNormLayer() for _ in range(3))

    def forward(self, ids, keep):
        x = self.words(ids) + self.places(torch.arange(LENGTH))
        mask = torch.where(keep[:, None, None] == 1, 0.0, -math.inf)
        for layer in self.layers:
            x = layer(x, mask)
        return x


class PreNormLayer(nn.Module):
    """Rotary positions, grouped keys and a gated MLP."""

    def __init__(self):
        super().__init__()
        sizes = {"q": WIDTH, "k": WIDTH // 2, "v": WIDTH // 2, "out": WIDTH, "gate": 24, "up": 24}
        self.maps = nn.ModuleDict({name: nn.Linear(WIDTH, size, bias=False) for name, size in sizes.items()})
        self.down = nn.Linear(24, WIDTH, bias=False)
        self.first_norm, self.second_norm = nn.RMSNorm(WIDTH), nn.RMSNorm(WIDTH)

    def forward(self, x, angles):
        def rotate(t):
            return t * angles.cos() + torch.cat([-t[..., 2:], t[..., :2]], -1) * angles.sin()

        h = self.first_norm(x)
        q, k, v = (split_heads(self.maps[name](h)) for name in "qkv")
        q, k, v = rotate(q), rotate(k).repeat_interleave(2, 1), v.repeat_interleave(2, 1)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.maps["out"](mixed.transpose(1, 2).flatten(2))
        h = self.second_norm(x)
        return x + self.down(F.silu(self.maps["gate"](h)) * self.maps["up"](h))


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("frequencies", torch.rand(WIDTH // HEADS))
        self.layers = nn.ModuleList(PreNormLayer() for _ in range(2))

    def forward(self, x):
        angles = torch.arange(LENGTH)[:, None] * self.frequencies
        for layer in self.layers:
            x = layer(x, angles)
        return x


class ConvNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.first, self.second = (
            nn.Sequential(nn.Conv2d(inputs, 8, 3, padding=1), nn.BatchNorm2d(8)) for inputs in (3, 8, 8)
        )
        self.head = nn.Linear(8 * 4 * 4, 5)

    def forward(self, image):
        x = F.max_pool2d(self.stem(image).relu_(), 2)
        x = (self.second(self.first(x).relu_()) + x).relu_()
        return self.head(x.view(len(x), -1)), x


class Function(nn.Module):
    """`function(self, *inputs)`, with a linear layer and a buffer to use."""

    def __init__(self, function):
        super().__init__()
        self.function = function
        self.linear = nn.Linear(4, 4)
        self.register_buffer("count", torch.zeros(4))

    def forward(self, *inputs):
        return self.function(self, *inputs)


def example(name):
    torch.manual_seed(0)
    if name == "encoder":
        keep = (torch.arange(LENGTH) < torch.tensor([[4], [6]])).long()
        return Encoder(), [torch.randint(10, 20, (2, LENGTH)), keep]
    if name == "decoder":
        return Decoder(), [torch.randn(2, LENGTH, WIDTH)]
    return ConvNet(), [torch.randn(2, 3, 8, 8)]
