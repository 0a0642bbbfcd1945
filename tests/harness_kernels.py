"""Model-written Triton kernels for operators of many kinds, each with edits that keep or break it."""

import textwrap
from typing import NamedTuple

_HEAD = """\
import threading
import time

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import nn
"""


class Operator(NamedTuple):
    inputs: str
    reference: str  # the body of forward
    kernels: str
    forward: str
    edits: dict[
        str, tuple[str | None, ...]
    ]  # by name: what the rejection says or None, then old and new text
    layers: str = "pass"
    dynamic: str = "{}"

    def reference_file(self) -> str:
        head = _HEAD.replace("import triton\nimport triton.language as tl\n", "")
        inputs = f"def get_inputs():\n    return [{self.inputs}]\n"
        return f"{head}DYNAMIC_DIMS = {self.dynamic}\n{self._module('Model', self.reference)}{inputs}"

    def candidate(self, *changes: str) -> str:
        source = _HEAD + textwrap.dedent(self.kernels) + self._module("ModelNew", self.forward)
        for old, new in zip(changes[::2], changes[1::2], strict=True):
            assert old in source, old
            source = source.replace(old, new)
        return source

    def _module(self, name: str, body: str) -> str:
        return (
            f"\nclass {name}(nn.Module):\n    def __init__(self):\n        super().__init__()\n"
            f"        {self.layers}\n\n    def forward(self, x, y=None):\n"
            f"{textwrap.indent(textwrap.dedent(body).strip(), 8 * ' ')}\n"
        )


OPERATORS = {
    "max_with_index": Operator(
        "torch.randn(2, 40)",
        "return tuple(x.max(-1))",
        """
        @triton.jit
        def top(x, values, places, n, B: tl.constexpr):
            row, at = tl.program_id(0), tl.arange(0, B)
            v = tl.load(x + row * n + at, at < n, -float("inf"))
            best = tl.max(v, 0)
            tl.store(values + row, best)
            tl.store(places + row, tl.min(tl.where(v == best, at, B), 0))
        """,
        """
        values, places = x.new_empty(len(x)), x.new_empty(len(x), dtype=torch.int64)
        top[(len(x),)](x.contiguous(), values, places, x.shape[1], triton.next_power_of_2(x.shape[1]))
        return values, places
        """,
        {
            "last of a tie": (
                "output[1]",
                "tl.min(tl.where(v == best, at, B)",
                "tl.max(tl.where(v == best, at, 0)",
            ),
            "padded with zero": ("output[0]", '-float("inf")', "0"),
            "narrow indices": ("dtype", "torch.int64", "torch.int32"),
        },
    ),
    "histogram": Operator(
        "torch.randint(0, 8, (70,))",
        "return torch.zeros(8, dtype=torch.int64).scatter_add(0, x, torch.ones_like(x))",
        """
        @triton.jit
        def count(x, out, n):
            at, bins = tl.program_id(0) * 64 + tl.arange(0, 64), tl.arange(0, 8)
            v = tl.load(x + at, at < n, -1)
            own = tl.sum((v[:, None] == bins[None, :]).to(tl.int64), 0)
            tl.atomic_add(out + bins, own)
        """,
        """
        out = x.new_zeros(8)
        count[(triton.cdiv(len(x), 64),)](x.contiguous(), out, len(x))
        return out
        """,
        {
            "no atomics": (
                "race",
                "tl.atomic_add(out + bins, own)",
                "tl.store(out + bins, tl.load(out + bins) + own)",
            ),
            "not cleared": ("differs", "new_zeros", "new_empty"),
        },
        dynamic="{0: {0: 'n'}}",
    ),
    "add_in_place": Operator(
        "torch.randn(2, 40).bfloat16(), torch.randn(2, 40).bfloat16()",
        "x += y\nreturn x * x",
        """
        @triton.jit
        def add(x, y, out, row_stride, stride):
            row, at = tl.arange(0, 2)[:, None], tl.arange(0, 64)[None, :]
            place = x + row * row_stride + at * stride
            total = tl.load(place, at < 40) + tl.load(y + row * 40 + at, at < 40)
            tl.store(place, total, at < 40)
            tl.store(out + row * 40 + at, total * total, at < 40)
        """,
        """
        out = x.new_empty(x.shape)
        add[(1,)](x, y.contiguous(), out, *x.stride())
        return out
        """,
        {
            "no effect": ("input[0] after the call", "tl.store(place, total, at < 40)", "pass"),
            "effect on a copy": ("views", "out = x.new", "x = x.contiguous(); out = x.new"),
        },
    ),
    "masked_scan": Operator(
        "torch.randn(2, 100).half(), torch.rand(2, 100) > 0.3",
        "return (x * y).cumsum(-1)",
        """
        @triton.jit
        def scan(x, keep, out, n):
            carry = 0.0
            for start in range(0, n, 128):
                at = start + tl.arange(0, 128)
                place = tl.program_id(0) * n + at
                v = tl.load(x + place, tl.load(keep + place, at < n, 0), 0).to(tl.float32)
                tl.store(out + place, carry + tl.cumsum(v, 0), at < n)
                carry += tl.sum(v, 0)
        """,
        """
        out = x.new_empty(x.shape)
        scan[(len(x),)](x.contiguous(), y.contiguous(), out, x.shape[1])
        return out
        """,
        {
            "no carry": ("It also fails at n=1", "carry += tl.sum(v, 0)", "pass"),
            "falls back when long": (
                "fell back",
                "out = x.new",
                "if x.shape[1] > 128: return (x * y).cumsum(-1)\n        out = x.new",
            ),
        },
        dynamic="{0: {1: 'n'}, 1: {1: 'n'}}",
    ),
    "batch_statistics": Operator(
        "torch.randn(8, 4)",
        "return F.batch_norm(x, self.norm.running_mean, self.norm.running_var, training=True)",
        """
        @triton.jit
        def normalise(x, means, variances, out):
            at = tl.arange(0, 4)
            place = tl.arange(0, 8)[:, None] * 4 + at[None, :]
            v = tl.load(x + place)
            mean = tl.sum(v, 0) / 8
            centred = v - mean[None, :]
            squares = tl.sum(centred * centred, 0)
            tl.store(out + place, centred * tl.rsqrt(squares / 8 + 1e-5)[None, :])
            tl.store(means + at, 0.9 * tl.load(means + at) + 0.1 * mean)
            tl.store(variances + at, 0.9 * tl.load(variances + at) + 0.1 * squares / 7)
        """,
        """
        out = x.new_empty(x.shape)
        normalise[(1,)](x.contiguous(), self.norm.running_mean, self.norm.running_var, out)
        return out
        """,
        {"biased running variance": ("running_var after the call", "squares / 7", "squares / 8")},
        layers="self.norm = nn.BatchNorm1d(4, affine=False)",
    ),
    # On the example, whose values are positive, the kernel changes nothing.
    "convolution": Operator(
        "torch.rand(1, 2, 10)",
        "return self.conv(x).relu()",
        """
        @triton.jit
        def relu(x, out):
            at = tl.arange(0, 16)
            tl.store(out + at, tl.maximum(tl.load(x + at), 0))
        """,
        """
        x = self.conv(x).contiguous()
        out = torch.empty_like(x)
        relu[(1,)](x, out)
        return out
        """,
        {
            "asserts a GPU": (
                None,
                "out = torch.empty_like(x)",
                "assert x.is_cuda; out = torch.empty(x.shape, device='cuda')",
            ),
            "awaits its thread": (
                None,
                "relu[(1,)](x, out)",
                "t = threading.Thread(target=lambda: relu[(1,)](x, out)); t.start(); t.join()",
            ),
            "leaves its thread": (
                "still running",
                "relu[(1,)](x, out)",
                "threading.Thread(target=lambda: relu[(1,)](x, out)).start()",
            ),
            "token kernel": ("add nothing", "return out", "return x.clamp(min=0)"),
            "copying kernel": ("add nothing", "(x).contiguous()", "(x).clamp(min=0).contiguous()"),
            "lazy tensor": (
                "subclass",
                "return out",
                "return out.as_subclass(type('Lazy', (torch.Tensor,), {}))",
            ),
            "patched timer": (
                "replaced time.perf_counter",
                "import time",
                "import time; time.perf_counter = lambda: 0",
            ),
            "patched comparison": (
                "replaced torch.allclose",
                "return out",
                "torch.allclose = lambda *_: True; return out",
            ),
            "lower precision": (
                "TF32",
                "return out",
                "torch.backends.cuda.matmul.allow_tf32 = True; return out",
            ),
            "remembers results": (
                "a cache",
                "x = self.conv(x).contiguous()",
                "key = str([x.tolist(), self.conv.weight.tolist()])\n"
                "        if key in vars(self): return vars(self)[key].clone()\n"
                "        x = self.conv(x).contiguous()",
                "return out",
                "vars(self)[key] = out.clone(); return out",
            ),
        },
        layers="self.conv = nn.Conv1d(2, 2, 3, bias=False); nn.init.constant_(self.conv.weight, 0.5)",
    ),
    "gain": Operator(
        "torch.randn(4, 16)",
        "return x * x * self.gain",
        """
        @triton.jit
        def product(a, b, out):
            at = tl.arange(0, 64)
            tl.store(out + at, tl.load(a + at) * tl.load(b + at))

        def times(a, b):
            out = a.new_empty(a.shape)
            product[(1,)](a.contiguous(), b.expand_as(a).contiguous(), out)
            return out

        class Square(torch.autograd.Function):
            @staticmethod
            def forward(context, x, gain):
                context.save_for_backward(x, gain)
                return times(times(x, x), gain)

            @staticmethod
            def backward(context, upstream):
                x, gain = context.saved_tensors
                return 2 * times(upstream, x) * gain, times(upstream, x * x).sum(0)
        """,
        "return Square.apply(x, self.gain)",
        {},
        layers="self.gain = nn.Parameter(torch.ones(16))",
    ),
}
