"""Small problems that between them reach every lowering rule, as (forward's body, inputs, constructor's body)."""

# ruff: noqa: E501

TEMPLATE = """
import torch
import torch.nn.functional as F
from torch import nn, randn, randint

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        {init}

    def forward(self, x, y=None, z=None, m=None):
        {body}

def get_inputs():
    return [{inputs}]
"""

MAPS = {
    "activations": (
        "return F.gelu(x) * F.silu(y) + F.gelu(x, approximate='tanh'), F.hardswish(x)",
        "randn(3, 37), randn(37)",
    ),
    "softmax": ("return (x * 3).softmax(-1), x.log_softmax(0)", "randn(5, 301)"),
    "masked_rows": ("return (x.masked_fill(y, -1e20) * 0.17).softmax(-1)", "randn(6, 40), randn(6, 1) > 0"),
    "layer_norm": ("return self.n(x + y)", "randn(2, 7, 50), randn(2, 7, 50)", "self.n = nn.LayerNorm(50)"),
    "rms_norm": (
        "return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * y",
        "randn(9, 64), randn(64)",
    ),
    "pooled": (
        "m = y.unsqueeze(-1).float(); return F.normalize((x * m).sum(1) / m.sum(1), dim=-1)",
        "randn(3, 9, 20), randint(1, 3, (3, 9))",
    ),
    "totals": (
        "return x.sum(), x.amax((0, 2)), x.var(1), x.min(-1).values, (x > 2).any(-1)",
        "randn(2, 3, 300)",
    ),
    "rotary": (
        "a, b = x.chunk(2, -1); return x * y + torch.cat([-b, a], -1) * z",
        "randn(2, 5, 3, 64).transpose(1, 2), randn(5, 64), randn(5, 64)",
    ),
    "odd_joins": (
        "return torch.cat([x, y.exp(), x.flip(1)], 1), F.pad(x, (2, -1, 1, 0), value=3.0)",
        "randn(4, 5), randn(4, 18)",
    ),
    "rolls_and_reflections": (
        "return x.roll((2, -9), (0, -1)), x.roll(-7) + 1, F.pad(x, (2, 3), mode='reflect')",
        "randn(3, 4, 21)",
    ),
    "views": ("return x.permute(2, 0, 1).reshape(10, -1)[1::2, 3:].t() + 1", "randn(4, 6, 5)"),
    "masks": (
        "return x.masked_fill(~y | (x.abs() < 0.1), -1e9).clamp(-2, 2), x.tril(1)",
        "randn(7, 19), randn(7, 19) > 0",
    ),
    "pools": (
        "return F.max_pool2d(x, 3, 2, 1), F.avg_pool2d(x, 2)",
        "randn(2, 10, 7, 9).contiguous(memory_format=torch.channels_last)",
    ),
    "group_norm": ("return self.n(x).relu_()", "randn(2, 6, 5, 5)", "self.n = nn.GroupNorm(3, 6)"),
    "partial_pools": (
        "return F.avg_pool3d(x, 3, 2, 1, True, False), F.adaptive_avg_pool2d(x[0], (3, 7)), F.max_pool1d(x[0, 0], 3, 2, 1)",
        "randn(1, 2, 4, 5, 40)",
    ),
    "positions_and_scans": (
        "return x.floor().argmax(1), *x.min(0), x[:3, :7].argmin(), x.cumsum(1)",
        "randn(5, 300)",
    ),
}

GATHERS = {
    "embedding": (
        "return self.n(self.e(x))",
        "randint(0, 50, (2, 9))",
        "self.e = nn.Embedding(50, 24); self.n = nn.LayerNorm(24)",
    ),
    "indexing": (
        "return x.gather(1, y), x[:, y[0] - 4], x.index_select(0, y[1]), (y * 2**30).int() + 1",
        "randn(8, 8), randint(0, 8, (8, 11))",
    ),
    "libm": (
        "return x.sin() + x.abs().pow(y) + F.softplus(x) + F.elu(x) + x.floor()",
        "randn(3, 21), randn(3, 21)",
    ),
}

CONTRACTIONS = {
    "linear": (
        "return F.gelu(self.a(x)) + y",
        "randn(2, 7, 600), randn(2, 7, 53)",
        "self.a = nn.Linear(600, 53)",
    ),
    "one_row": (
        "return self.b(self.a(x).tanh())",
        "randn(1, 40)",
        "self.a = nn.Linear(40, 200); self.b = nn.Linear(200, 1)",
    ),
    "gated": (
        "return self.n(self.c(F.silu(self.a(x)) * self.b(x)) + x)",
        "randn(70, 32)",
        "self.a, self.b, self.c, self.n = nn.Linear(32, 48), nn.Linear(32, 48), nn.Linear(48, 32), nn.LayerNorm(32)",
    ),
    "heads": (
        "return self.a(x).view(5, 4, 6).permute(2, 1, 0).contiguous().sin()",
        "randn(16, 5).t()",
        "self.a = nn.Linear(16, 24)",
    ),
    "batched": (
        "return (x @ y.transpose(1, 2) * 0.3).softmax(-1) @ z",
        "randn(3, 13, 10), randn(3, 21, 10), randn(3, 21, 9)",
    ),
    "attention": (
        "return F.scaled_dot_product_attention(x, y, z, m).transpose(1, 2).reshape(2, 13, 48)",
        "randn(2, 13, 2, 24).transpose(1, 2), randn(2, 2, 700, 24), randn(2, 2, 700, 24), (randn(2, 1, 13, 700) > 0) & (randn(13, 1) > -1)",
    ),
    "causal": (
        "return F.scaled_dot_product_attention(x, y, z, is_causal=True, enable_gqa=True)",
        "randn(1, 4, 300, 16), randn(1, 2, 300, 16), randn(1, 2, 300, 16)",
    ),
    "conv": (
        "return self.n(self.c(x)).relu()",
        "randn(2, 5, 9, 8).contiguous(memory_format=torch.channels_last)",
        "self.c = nn.Conv2d(5, 20, 3, 2, 1); self.n = nn.BatchNorm2d(20)",
    ),
    "grouped_conv": (
        "return self.b(self.a(x))",
        "randn(2, 8, 31)",
        "self.a = nn.Conv1d(8, 12, 3, dilation=2, groups=2); self.b = nn.Conv1d(12, 12, 5, padding=2, groups=12)",
    ),
}

# Operators and schedules that only C++ has.
CPP_CASES = {
    "transposed": (
        "return F.mish(self.a(x)), self.b(y)",
        "randn(2, 6, 3, 2, 9), randn(2, 3, 4, 19).contiguous(memory_format=torch.channels_last)",
        "self.a = nn.ConvTranspose3d(6, 10, (2, 3, 4), (1, 3, 2), 1, (0, 2, 1), 2, dilation=(2, 2, 1)); self.b = nn.ConvTranspose2d(3, 20, 3, padding=(0, 1))",
    ),
    "long_lines": ("return self.a(x).amax(1)", "randn(2, 3, 601)", "self.a = nn.ConvTranspose1d(3, 5, 3, 2)"),
    "grouped_reductions": (
        "h = self.c(x); return self.n(h), h.softmax(1), F.max_pool2d(h.tanh(), 2).mean((1, 2, 3))",
        "randn(4, 3, 11, 21)",
        "self.c, self.n = nn.Conv2d(3, 12, 3), nn.GroupNorm(4, 12)",
    ),
    "channels_last_groups": (
        "return F.silu(self.n(x + 9)), x.mean((2, 3)), *torch.native_group_norm(x, None, None, 2, 132, 1221, 3, 1e-5)",
        "randn(2, 132, 33, 37).contiguous(memory_format=torch.channels_last)",
        "self.n = nn.GroupNorm(33, 132)",
    ),
    "reductions_in_pieces": (
        "return x / x.norm(), x.mean(0), x[:9].prod(0), x[:40].cumprod(0)",
        "randn(70001, 3)",
    ),
}

CASES = MAPS | GATHERS | CONTRACTIONS


def write_problem(folder, body, inputs, init="pass"):
    path = folder / "problem.py"
    path.write_text(TEMPLATE.format(body=body, inputs=inputs, init=init))
    return path
