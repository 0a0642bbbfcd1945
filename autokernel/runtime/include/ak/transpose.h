// Transposes in registers, several times faster than lane by lane.
#pragma once
#include <utility>

#include "ak/vec.h"

namespace ak {

// a[FIRST], b[FIRST], a[FIRST + 1], b[FIRST + 1], ...
template <int FIRST, int... LANE>
AK_INLINE Vec interleave(Vec a, Vec b, std::integer_sequence<int, LANE...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, (FIRST + LANE / 2 + LANE % 2 * W)...);
#else
  return __builtin_shuffle(a, b, Mask{(FIRST + LANE / 2 + LANE % 2 * W)...});
#endif
}

// read(i) gives row i of a W x W block, and write(j, vector) receives its column j.
template <class Read, class Write>
AK_INLINE void transpose(Read read, Write write) {
  constexpr auto LANES = std::make_integer_sequence<int, W>();
  Vec rows[W], next[W];
#pragma GCC unroll 16
  for (int i = 0; i < W; ++i) rows[i] = read(i);
#pragma GCC unroll 4
  for (int round = 1; round < W; round *= 2) {
#pragma GCC unroll 8
    for (int i = 0; i < W / 2; ++i) {
      next[2 * i] = interleave<0>(rows[i], rows[i + W / 2], LANES);
      next[2 * i + 1] = interleave<W / 2>(rows[i], rows[i + W / 2], LANES);
    }
#pragma GCC unroll 16
    for (int i = 0; i < W; ++i) rows[i] = next[i];
  }
#pragma GCC unroll 16
  for (int j = 0; j < W; ++j) write(j, rows[j]);
}

}  // namespace ak
