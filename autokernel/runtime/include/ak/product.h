// A register tile that reads both sides where they lie, and hands its sums on while they are in registers.
#pragma once
#include "ak/tile.h"

namespace ak {

// finish(r, v, sum) receives, for r < ROWS and v < VECTORS, the sum over k < depth of
//   left[r * ROW_STRIDE + k * DEPTH_STRIDE] * load(right + k * right_stride + v * W).
// Meanwhile it fetches AHEAD bytes from `ahead` per step of depth.
template <int ROWS, int VECTORS, Index ROW_STRIDE, Index DEPTH_STRIDE = 1, int AHEAD = 0, class Finish>
AK_INLINE void product(const float* left, const float* right, Index right_stride, Index depth, Finish finish,
                       const void* ahead = nullptr) {
  Vec totals[ROWS][VECTORS];
#pragma GCC unroll 32
  for (int i = 0; i < ROWS * VECTORS; ++i) totals[i / VECTORS][i % VECTORS] = Vec{};
  const char* fetched = static_cast<const char*>(ahead);
#pragma GCC unroll 2
  for (Index k = 0; k < depth; ++k, left += DEPTH_STRIDE, right += right_stride, fetched += AHEAD) {
    asm("" : "+r"(left));  // or GCC keeps a pointer for each row
#pragma GCC unroll 16
    for (int line = 0; line < AHEAD; line += 64) __builtin_prefetch(fetched + line, 0, 2);
    Vec columns[VECTORS];
#pragma GCC unroll 16
    for (int v = 0; v < VECTORS; ++v) columns[v] = load(right + v * W);
#pragma GCC unroll 32
    for (int r = 0; r < ROWS; ++r) {
      const Vec broadcast = splat(left[r * ROW_STRIDE]);
#pragma GCC unroll 16
      for (int v = 0; v < VECTORS; ++v) totals[r][v] = add_product(totals[r][v], broadcast, columns[v]);
    }
  }
#pragma GCC unroll 32
  for (int i = 0; i < ROWS * VECTORS; ++i) finish(i / VECTORS, i % VECTORS, totals[i / VECTORS][i % VECTORS]);
}

}  // namespace ak
