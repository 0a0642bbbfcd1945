// The register tile that every contraction is built on, and the packing that feeds it.
#pragma once
#include "ak/vec.h"

namespace ak {

// A matrix of `depth` x `columns` is packed as panels of VECTORS * W columns: [panel][depth][VECTORS * W].
// The last panel is padded with zeros. value(batch, k, first_column, lanes) gives the elements.
template <int VECTORS, class Value>
AK_INLINE void pack(const Step& step, float* packed, Index batches, Index depth, Index columns, Value value) {
  constexpr Index WIDTH = VECTORS * W;
  const Index panels = ceil_div(columns, WIDTH);
  for_each<even>(step, batches * panels, [&](Index unit) AK_LAMBDA {
    const Index batch = unit / panels, begin = unit % panels * WIDTH, end = least(begin + WIDTH, columns);
    float* row = packed + unit * depth * WIDTH;
    for (Index k = 0; k < depth; ++k, row += WIDTH) {
      if (end - begin < WIDTH)
        for (int v = 0; v < VECTORS; ++v) store(row + v * W, Vec{});
      for_vectors(begin, end, [&](Index column, int lanes) AK_LAMBDA {
        store(row + column - begin, first_lanes(lanes) ? value(batch, k, column, lanes) : Vec{});
      });
    }
  });
}

// Memory to fetch while a tile computes: `stride` bytes further for each step along the depth.
struct Ahead {
  const char* address = nullptr;
  Index stride = 0;
};

// sums[ROWS][VECTORS * W] (+)= rows x panel. left(r) points to `depth` consecutive floats of row r; the rows
// of `sums` are `sums_stride` floats apart. PREFETCHES cache lines are requested per step along the depth.
template <int ROWS, int VECTORS, int PREFETCHES = 0, class Left>
__attribute__((noinline)) void tile(Left left, const float* panel, Index depth, float* sums, Index sums_stride,
                                    bool accumulate, Ahead ahead = {}) {
  const float* rows[ROWS];
  Vec totals[ROWS][VECTORS];
#pragma GCC unroll 16
  for (int r = 0; r < ROWS; ++r) {
    rows[r] = left(r);
#pragma GCC unroll 16
    for (int v = 0; v < VECTORS; ++v) totals[r][v] = Vec{};
  }
#pragma GCC unroll 2
  for (Index k = 0; k < depth; ++k, panel += VECTORS * W, ahead.address += ahead.stride) {
#pragma GCC unroll 16
    for (int line = 0; line < PREFETCHES; ++line) __builtin_prefetch(ahead.address + 64 * line, 0, 2);
    Vec right[VECTORS];
#pragma GCC unroll 16
    for (int v = 0; v < VECTORS; ++v) right[v] = load(panel + v * W);
#pragma GCC unroll 16
    for (int r = 0; r < ROWS; ++r) {
      const Vec broadcast = splat(rows[r][k]);
#pragma GCC unroll 16
      for (int v = 0; v < VECTORS; ++v) totals[r][v] += broadcast * right[v];
    }
  }
#pragma GCC unroll 16
  for (int r = 0; r < ROWS; ++r)
#pragma GCC unroll 16
    for (int v = 0; v < VECTORS; ++v) {
      float* target = sums + r * sums_stride + v * W;
      store(target, accumulate ? totals[r][v] + load(target) : totals[r][v]);
    }
}

}  // namespace ak
