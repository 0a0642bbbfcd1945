// Loads of elements that lie a few apart, as in pooling: whole vectors and shuffles in place of a gather.
#pragma once
#include <utility>

#include "ak/vec.h"

namespace ak {

// `found`, with the lanes that the PART-th vector of memory holds taken from `part`.
template <int STRIDE, int PART, int... LANE>
AK_INLINE Vec with_part(Vec found, Vec part, std::integer_sequence<int, LANE...>) {
#if defined(__clang__)
  return __builtin_shufflevector(found, part, (LANE * STRIDE / W == PART ? W + LANE * STRIDE % W : LANE)...);
#else
  return __builtin_shuffle(found, part, Mask{(LANE * STRIDE / W == PART ? W + LANE * STRIDE % W : LANE)...});
#endif
}

// source[0], source[STRIDE], ... It touches nothing past the last of `lanes` elements.
template <int STRIDE, int PART = 0>
AK_INLINE Vec load_every(const float* source, int lanes, Vec found = Vec{}) {
  const int left = (lanes - 1) * STRIDE + 1 - PART * W;
  if (left <= 0) return found;
  const Vec part = load(source + PART * W, left < W ? left : W);
  found = with_part<STRIDE, PART>(found, part, std::make_integer_sequence<int, W>());
  if constexpr (PART + 1 < STRIDE) return load_every<STRIDE, PART + 1>(source, lanes, found);
  else return found;
}

}  // namespace ak
