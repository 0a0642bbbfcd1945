"""One problem for each family of kernels, in any float type: tiny for tests, large for a GPU."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import jinja2

DTYPES = ("float32", "float16", "bfloat16")


@dataclass(frozen=True)
class Family:
    forward: str
    inputs: Mapping[str, str]
    sizes: Mapping[str, tuple[int, int]]  # tiny and large
    layers: Mapping[str, str] = field(default_factory=dict)
    memory_bound: bool = True  # at the large size, reading the inputs and writing the result is all it needs


_ROWS = {"M": (10, 32768), "N": (200, 4096)}
_MATRIX = {"x": "randn(M, N)"}
_GATED = {"gate": "nn.Linear(K, N, bias=False)", "up": "nn.Linear(K, N, bias=False)"}
_HEADS = dict.fromkeys("qkv", "randn(B, S, H, D).transpose(1, 2)")
_GROUPED = dict.fromkeys("kv", "randn(B, G, S, D)")

FAMILIES = {
    "elementwise": Family(
        "return F.silu(x + bias) * y", {**_MATRIX, "y": "randn(M, N)", "bias": "randn(N)"}, _ROWS
    ),
    "softmax": Family("return (x * 0.5).softmax(-1)", _MATRIX, _ROWS),
    "layer_norm": Family(
        "return self.norm(x + y)", {**_MATRIX, "y": "randn(M, N)"}, _ROWS, {"norm": "nn.LayerNorm(N)"}
    ),
    "rms_norm": Family(
        "wide = x.float()\n"
        "return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)",
        {**_MATRIX, "weight": "randn(N)"},
        _ROWS,
    ),
    "cross_entropy": Family(
        "return F.cross_entropy(x, labels, ignore_index=0)",
        {**_MATRIX, "labels": "torch.randint(0, N, (M,))"},
        {"M": (10, 4096), "N": (300, 128256)},
    ),
    "rotary": Family(
        "first, second = x.chunk(2, -1)\nreturn x * cos + torch.cat([-second, first], -1) * sin",
        {"x": "randn(B, S, H, D).transpose(1, 2)", "cos": "randn(S, D)", "sin": "randn(S, D)"},
        {"B": (2, 8), "S": (5, 4096), "H": (3, 32), "D": (32, 128)},
    ),
    "row_sum": Family("return x.sum(-1)", _MATRIX, _ROWS),
    "column_sum": Family("return x.sum(0)", _MATRIX, {"M": (70, 32768), "N": (40, 4096)}),
    "total": Family("return x.mean()", _MATRIX, _ROWS),
    "embedding": Family(
        "return self.table(tokens)",
        {"tokens": "torch.randint(0, V, (M,))"},
        {"V": (50, 32768), **_ROWS},
        {"table": "nn.Embedding(V, N)"},
        memory_bound=False,  # its traffic depends on which rows repeat
    ),
    "matmul": Family(
        "return F.gelu(self.linear(x)) + y",
        {"x": "randn(M, K)", "y": "randn(M, N)"},
        {"M": (70, 4096), "K": (72, 4096), "N": (40, 4096)},
        {"linear": "nn.Linear(K, N)"},
        memory_bound=False,
    ),
    "batched_matmul": Family(
        "return (x @ y).relu()",
        {"x": "randn(B, M, K)", "y": "randn(B, K, N)"},
        {"B": (3, 32), "M": (20, 1024), "K": (24, 1024), "N": (40, 1024)},
        memory_bound=False,
    ),
    "decode_matmul": Family(
        "return self.linear(x) + y",
        {"x": "randn(1, K)", "y": "randn(1, N)"},
        {"K": (136, 4096), "N": (24, 32768)},
        {"linear": "nn.Linear(K, N, bias=False)"},
    ),
    "gated_mlp": Family(
        "return self.down(F.silu(self.gate(x)) * self.up(x))",
        {"x": "randn(M, K)"},
        {"M": (20, 2048), "K": (32, 4096), "N": (80, 14336)},
        {**_GATED, "down": "nn.Linear(N, K, bias=False)"},
        memory_bound=False,
    ),
    "patch_embedding": Family(
        "return self.project(x).flatten(2).transpose(1, 2)",
        {"x": "randn(B, 3, S, S)"},
        {"B": (2, 64), "S": (24, 224), "P": (8, 16), "N": (24, 768)},
        {"project": "nn.Conv2d(3, N, P, stride=P)"},
        memory_bound=False,
    ),
    "masked_attention": Family(
        "return F.scaled_dot_product_attention(q, k, v, mask)",
        {**_HEADS, "mask": "torch.rand(B, 1, S, S) > 0.3"},
        {"B": (2, 16), "S": (40, 512), "H": (2, 12), "D": (16, 64)},
        memory_bound=False,
    ),
    "causal_attention": Family(
        "return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)",
        {"q": _HEADS["q"], **_GROUPED},
        {"B": (1, 2), "S": (150, 4096), "H": (2, 32), "G": (1, 8), "D": (32, 128)},
        memory_bound=False,
    ),
    "decode_attention": Family(
        "return F.scaled_dot_product_attention(q, k, v, enable_gqa=True)",
        {"q": "randn(B, H, 1, D)", **_GROUPED},
        {"B": (1, 8), "S": (150, 16384), "H": (4, 32), "G": (2, 8), "D": (32, 128)},
    ),
}


def write_family(
    folder: Path, name: str, dtype: str = "float32", size: Literal["tiny", "large"] = "tiny", **sizes: int
) -> Path:
    """Writes the family's problem as a KernelBench file. `sizes` replaces some of its sizes by name."""
    family = FAMILIES[name]
    sizes = {axis: pair[size == "large"] for axis, pair in family.sizes.items()} | sizes
    text = Path(__file__).with_suffix(".j2").read_text(encoding="utf-8")
    template = jinja2.Template(text, trim_blocks=True, lstrip_blocks=True, keep_trailing_newline=True)
    path = folder / f"{name}_{dtype}.py"
    path.write_text(template.render(family=family, dtype=dtype, sizes=sizes), encoding="utf-8")
    return path
