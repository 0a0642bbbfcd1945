"""Kernels for the tests of the Triton back end, and the checks that run beside them in a worker."""

from autokernel.backends import triton as backend

backend.do_without_gpu()

import torch  # noqa: E402
import triton  # noqa: E402
import triton.language as tl  # noqa: E402
from triton.language.extra import libdevice  # noqa: E402
from triton.language.extra.cuda.libdevice import erfc  # noqa: E402


@triton.jit
def arithmetic(x, y, out, scale, N: tl.constexpr):
    at = tl.arange(0, N)
    a, b = tl.load(x + at), tl.load(y + at)
    tl.store(out + at, a * b + a)
    tl.store(out + N + at, tl.where((a > b) & (a > 0), -a, tl.maximum(a, b) * 0.5))
    tl.store(out + 2 * N + at, a * scale)
    tl.store(out + 3 * N + at, a.to(tl.float32) / 3)
    tl.store(out + 4 * N + at, (at * 3).to(tl.bfloat16) + tl.full((N,), 2.0, tl.bfloat16))
    tl.store(out + 5 * N + at, tl.sum(tl.where(at < 2, a, 0.0), 0) + tl.zeros((N,), tl.bfloat16))


@triton.jit
def special(x, out, N: tl.constexpr):
    at = tl.arange(0, N)
    a = tl.load(x + at)
    tl.store(out + at, libdevice.tanh(a) + erfc(a) + libdevice.pow(tl.abs(a), 1.5) + libdevice.rint(a))


@triton.jit
def product(a, b, c, depth, B: tl.constexpr, K: tl.constexpr, PRECISION: tl.constexpr):
    rows, inner = tl.arange(0, B), tl.arange(0, K)
    total = tl.zeros((B, B), tl.float32)
    for start in range(0, depth, K):
        left = tl.load(a + rows[:, None] * depth + start + inner[None, :])
        right = tl.load(b + (start + inner[:, None]) * B + rows[None, :])
        total += tl.dot(left, right, input_precision=PRECISION)
    tl.store(c + rows[:, None] * B + rows[None, :], total)


@triton.jit
def copy(x, out, N: tl.constexpr):
    # mma.sync cp.async.bulk shfl.sync
    tl.store(out + tl.arange(0, N), tl.load(x + tl.arange(0, N)))


class Kernels:
    def arithmetic(self, x, y, scale):
        out = x.new_empty(6, len(x))
        arithmetic[(1,)](x, y, out, scale, len(x))
        return out

    def special(self, x):
        out = torch.empty_like(x)
        special[(1,)](x, out, len(x))
        return out

    def product(self, a, b, precision=None, tile=16, **options):
        c = a.new_empty(len(a), len(a), dtype=torch.float32)
        product[(1,)](a, b, c, a.shape[1], len(a), tile, precision, **options)
        return c, backend.precision_note()

    def compile_product(self, target, size, tile, stages):
        a = torch.empty(size, 512, dtype=torch.float16)
        with backend.compile_only(target) as found:
            self.product(a, a, tile=tile, num_stages=stages)
        return found

    def compile_copy(self, target, grid):
        x = torch.empty(1024)
        with backend.compile_only(target) as found:
            for _ in range(2):
                copy[lambda meta: grid](x, x, N=1024)
        return found
