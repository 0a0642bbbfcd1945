// Threads that share a row, for elementwise kernels and reductions.
#pragma once
#include "ak/cuda/reduce.cuh"

namespace ak {

// THREADS threads, a power of two, that work on one of PIECES pieces of one of ROWS rows.
// The grid has ceil(ROWS * PIECES * THREADS / BLOCK) blocks of BLOCK threads. A thread past the end of
// anything repeats the last element and drops the result, so loads need no mask and barriers are safe.
// With SLICES, that many copies of each team share the terms of `fold`, and the grid is as many times larger.
template <auto ROWS, int THREADS, int BLOCK, decltype(ROWS) PIECES = 1, int SLICES = 1>
struct Team {
  using Index = decltype(ROWS);
  static constexpr int width = BLOCK / SLICES, teams = width / THREADS;
  Index row, piece;
  int member, slice;
  bool active;

  AK_DEVICE Team() {
    const Index team = Index(blockIdx.x) * teams + (teams > 1 ? int(threadIdx.x % width / THREADS) : 0);
    active = ROWS * PIECES % teams == 0 || team < ROWS * PIECES;
    row = active ? team / PIECES : ROWS - 1;
    piece = team % PIECES;
    member = threadIdx.x % THREADS;
    slice = SLICES > 1 ? threadIdx.x / width : 0;
  }

  // The total of all lanes of the packs f(0) ... f(COUNT - 1), in every thread.
  template <class Op, Index COUNT, int UNROLL, class F>
  AK_DEVICE float reduce(F f) const {
    const auto packs = ak::fold<Op, ceil_div(COUNT, THREADS), UNROLL>([&](Index step) {
      const Index i = step * THREADS + member;
      const bool inside = step < COUNT / THREADS || i < COUNT;
      const float total = across_lanes<Op>(f(inside ? i : COUNT - 1));
      return Pack<float, 1>{{inside ? total : Op::identity()}};
    });
    return across_threads<Op, THREADS>(packs[0]);
  }

  // The greatest of those lanes, and the sum of exp(lane - greatest), in one pass.
  template <Index COUNT, int UNROLL, class F>
  AK_DEVICE Pack<float, 2> softmax(F f) const {
    constexpr int N = decltype(f(COUNT))::size;
    float top = -INFINITY, total = 0.f;
    _Pragma("unroll 1") for (Index first = member; first < COUNT; first += UNROLL * THREADS) {
      const auto packs =
          each<UNROLL>([&](int step) { return f(least<Index>(first + step * THREADS, COUNT - 1)); });
      const auto tops = each<UNROLL>([&](int step) { return across_lanes<Max>(packs[step]); });
      const float highest = maximum(top, across_lanes<Max>(tops)), base = highest == -INFINITY ? 0.f : highest;
      const auto sums = each<UNROLL>([&](int step) {
        const float sum = across_lanes<Sum>(each<N>([&](int lane) { return fast_exp(packs[step][lane] - base); }));
        return first + step * THREADS < COUNT ? sum : 0.f;
      });
      total = total * expf(top - base) + across_lanes<Sum>(sums);
      top = highest;
    }
    const float greatest = across_threads<Max, THREADS>(top);
    return {{greatest, across_threads<Sum, THREADS>(total * expf(top - greatest))}};
  }

  // The packs f(0) ... f(COUNT - 1) combined lane by lane, for this thread's own columns.
  template <class Op, Index COUNT, int UNROLL, class F>
  AK_DEVICE auto fold(F f) const {
    constexpr int N = decltype(f(COUNT))::size;
    auto total = ak::fold<Op, ceil_div(COUNT, SLICES), UNROLL>([&](Index step) {
      const Index k = step * SLICES + slice;
      const bool inside = COUNT % SLICES == 0 || k < COUNT;
      const auto term = f(inside ? k : COUNT - 1);
      return each<N>([&](int lane) { return inside ? term[lane] : Op::identity(); });
    });
    if constexpr (SLICES > 1) {
      __shared__ float parts[SLICES][N * width];
      __syncthreads();
      AK_UNROLL for (int lane = 0; lane < N; ++lane) parts[slice][lane * width + threadIdx.x % width] = total[lane];
      __syncthreads();
      for (int i = threadIdx.x; i < N * width; i += BLOCK)
        parts[0][i] = across_lanes<Op>(each<SLICES>([&](int other) { return parts[other][i]; }));
      __syncthreads();
      total = each<N>([&](int lane) { return parts[0][lane * width + threadIdx.x % width]; });
    }
    return total;
  }

  // Calls f(i, inside) for this thread's share of [0, COUNT). It may store only if `inside`.
  template <Index COUNT, int UNROLL, class F>
  AK_DEVICE void for_each(F f) const {
    constexpr Index steps = ceil_div(ceil_div(COUNT, THREADS), PIECES);
    _Pragma("unroll UNROLL") for (Index step = 0; step < steps; ++step) {
      const Index i = (piece * steps + step) * THREADS + member;
      const bool inside = (PIECES - 1) * steps + step < COUNT / THREADS || i < COUNT;
      f(inside ? i : COUNT - 1, inside && active && slice == 0);
    }
  }
};

}  // namespace ak
