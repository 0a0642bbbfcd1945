// Reductions in fp32, in a fixed order.
#pragma once
#include "ak/cuda/pack.cuh"

namespace ak {

struct Sum {
  static AK_DEVICE float identity() { return 0.f; }
  static AK_DEVICE float combine(float a, float b) { return a + b; }
};
struct Max {
  static AK_DEVICE float identity() { return -INFINITY; }
  static AK_DEVICE float combine(float a, float b) { return maximum(a, b); }
};
struct Min {
  static AK_DEVICE float identity() { return INFINITY; }
  static AK_DEVICE float combine(float a, float b) { return minimum(a, b); }
};

template <class Op, int N>
AK_DEVICE float across_lanes(const Pack<float, N>& pack) {
  if constexpr (N == 1) return pack[0];
  else return across_lanes<Op>(each<(N + 1) / 2>([&](int lane) {
    return lane < N / 2 ? Op::combine(pack[lane], pack[N - 1 - lane]) : pack[lane];
  }));
}

// Each run of THREADS neighbouring threads, a power of two, gets its total.
// The whole warp must call it, and with more than 32 threads the whole block.
template <class Op, int THREADS>
AK_DEVICE float across_threads(float value) {
  AK_UNROLL for (int distance = least(THREADS, 32) / 2; distance; distance /= 2)
    value = Op::combine(value, __shfl_xor_sync(~0u, value, distance));
  if constexpr (THREADS > 32) {
    constexpr int warps = THREADS / 32;
    __shared__ float totals[32];
    __syncthreads();  // the last reduction's totals may still be read
    if (threadIdx.x % 32 == 0) totals[threadIdx.x / 32] = value;
    __syncthreads();
    value = across_threads<Op, warps>(totals[threadIdx.x / THREADS * warps + threadIdx.x % warps]);
  }
  return value;
}

// Combines the packs f(0) ... f(count - 1) lane by lane, in one thread.
// UNROLL terms are loaded together. Long sums go in levels, which keeps rounding errors small.
template <class Op, int UNROLL, class Index, class F>
AK_DEVICE auto fold(Index count, F f) {
  constexpr int N = decltype(f(count))::size;
  const Index group = 32 * UNROLL, whole = count / UNROLL * UNROLL;
  const auto nothing = each<N>([](int) { return Op::identity(); });
  const auto add = [](Pack<float, N>& total, const Pack<float, N>& term) {
    AK_UNROLL for (int lane = 0; lane < N; ++lane) total[lane] = Op::combine(total[lane], term[lane]);
  };
  const auto run = [&](Index first, int terms) {
    auto total = f(first);
    AK_UNROLL for (int i = 1; i < UNROLL; ++i) if (i < terms) add(total, f(first + i));
    return total;
  };
  if (count > 0 && count <= UNROLL) return run(0, count);
  auto total = nothing;
  _Pragma("unroll 1") for (Index begin = 0; begin < whole; begin += group) {
    auto part = nothing;
    _Pragma("unroll 1") for (Index first = begin; first < least(begin + group, whole); first += UNROLL)
      add(part, run(first, UNROLL));
    add(total, part);
  }
  if (whole < count) add(total, run(whole, count - whole));
  return total;
}

template <class Op, auto COUNT, int UNROLL, class F>
AK_DEVICE auto fold(F f) { return fold<Op, UNROLL>(COUNT, f); }

}  // namespace ak
