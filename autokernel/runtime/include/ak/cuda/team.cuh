// Threads that share a row, for elementwise kernels and reductions.
#pragma once
#include "ak/cuda/reduce.cuh"

namespace ak {

// THREADS threads, a power of two, that work on one of the `pieces` of one of the `rows`.
// The grid has ceil(rows * pieces * THREADS / BLOCK) blocks of BLOCK threads. A thread past the end of
// anything repeats the last element and drops the result, so loads need no mask and barriers are safe.
// With SLICES, that many copies of each team share the terms of `fold`, and the grid is as many times larger.
template <class Size, int THREADS, int BLOCK, int SLICES = 1>
struct VaryingTeam {
  using Index = Size;
  static constexpr int width = BLOCK / SLICES, teams = width / THREADS;
  Index row, piece, pieces;
  int member, slice;
  bool active;

  AK_DEVICE VaryingTeam(Index rows, Index pieces) : pieces(pieces) {
    const Index team = Index(blockIdx.x) * teams + (teams > 1 ? int(threadIdx.x % width / THREADS) : 0);
    active = rows * pieces % teams == 0 || team < rows * pieces;
    row = active ? team / pieces : rows - 1;
    piece = team % pieces;
    member = threadIdx.x % THREADS;
    slice = SLICES > 1 ? threadIdx.x / width : 0;
  }

  // The total of all lanes of the packs f(0) ... f(count - 1), in every thread.
  template <class Op, int UNROLL, class F>
  AK_DEVICE float reduce(Index count, F f) const {
    const auto packs = ak::fold<Op, UNROLL>(ceil_div(count, THREADS), [&](Index step) {
      const Index i = step * THREADS + member;
      const bool inside = step < count / THREADS || i < count;
      const float total = across_lanes<Op>(f(inside ? i : count - 1));
      return Pack<float, 1>{{inside ? total : Op::identity()}};
    });
    return across_threads<Op, THREADS>(packs[0]);
  }

  // The greatest of those lanes, and the sum of exp(lane - greatest), in one pass.
  template <int UNROLL, class F>
  AK_DEVICE Pack<float, 2> softmax(Index count, F f) const {
    constexpr int N = decltype(f(count))::size;
    float top = -INFINITY, total = 0.f;
    _Pragma("unroll 1") for (Index first = member; first < count; first += UNROLL * THREADS) {
      const auto packs =
          each<UNROLL>([&](int step) { return f(least<Index>(first + step * THREADS, count - 1)); });
      const auto tops = each<UNROLL>([&](int step) { return across_lanes<Max>(packs[step]); });
      const float highest = maximum(top, across_lanes<Max>(tops)), base = highest == -INFINITY ? 0.f : highest;
      const auto sums = each<UNROLL>([&](int step) {
        const float sum = across_lanes<Sum>(each<N>([&](int lane) { return fast_exp(packs[step][lane] - base); }));
        return first + step * THREADS < count ? sum : 0.f;
      });
      total = total * expf(top - base) + across_lanes<Sum>(sums);
      top = highest;
    }
    const float greatest = across_threads<Max, THREADS>(top);
    return {{greatest, across_threads<Sum, THREADS>(total * expf(top - greatest))}};
  }

  // The packs f(0) ... f(count - 1) combined lane by lane, for this thread's own columns.
  template <class Op, int UNROLL, class F>
  AK_DEVICE auto fold(Index count, F f) const {
    constexpr int N = decltype(f(count))::size;
    auto total = ak::fold<Op, UNROLL>(ceil_div(count, SLICES), [&](Index step) {
      const Index k = step * SLICES + slice;
      const bool inside = count % SLICES == 0 || k < count;
      const auto term = f(inside ? k : count - 1);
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

  // Calls f(i, inside) for this thread's share of [0, count). It may store only if `inside`.
  template <int UNROLL, class F>
  AK_DEVICE void for_each(Index count, F f) const {
    const Index steps = ceil_div(ceil_div(count, THREADS), pieces);
    _Pragma("unroll UNROLL") for (Index step = 0; step < steps; ++step) {
      const Index i = (piece * steps + step) * THREADS + member;
      const bool inside = (pieces - 1) * steps + step < count / THREADS || i < count;
      f(inside ? i : count - 1, inside && active && slice == 0);
    }
  }
};

// The same with constants for its sizes.
template <auto ROWS, int THREADS, int BLOCK, decltype(ROWS) PIECES = 1, int SLICES = 1>
struct Team : VaryingTeam<decltype(ROWS), THREADS, BLOCK, SLICES> {
  using Index = decltype(ROWS);
  using Base = VaryingTeam<Index, THREADS, BLOCK, SLICES>;

  AK_DEVICE Team() : Base(ROWS, PIECES) {}
  template <class Op, Index COUNT, int UNROLL, class F>
  AK_DEVICE float reduce(F f) const { return Base::template reduce<Op, UNROLL>(COUNT, f); }
  template <Index COUNT, int UNROLL, class F>
  AK_DEVICE Pack<float, 2> softmax(F f) const { return Base::template softmax<UNROLL>(COUNT, f); }
  template <class Op, Index COUNT, int UNROLL, class F>
  AK_DEVICE auto fold(F f) const { return Base::template fold<Op, UNROLL>(COUNT, f); }
  template <Index COUNT, int UNROLL, class F>
  AK_DEVICE void for_each(F f) const { Base::template for_each<UNROLL>(COUNT, f); }
};

}  // namespace ak
