// Weights that were saved in bfloat16 have sixteen zero bits each. Without those, a product reads half the bytes
// and gives the same result to the last bit.
#pragma once
#include "ak/tile.h"

namespace ak {

// If no bit would be lost, joins rows 2i and 2i + 1 of a panel into row i, as the high and the low half of each word.
template <int VECTORS>
AK_INLINE bool narrow_panel(float* panel, Index depth) {
  Words bits{};
  for (Index i = 0; i < depth * VECTORS; ++i) bits |= (Words)load(panel + i * W);
  if (any_lane((Mask)(bits << 16))) return false;
  for (Index i = 0; i < depth / 2; ++i)
    for (int v = 0; v < VECTORS; ++v) {
      const float* pair = panel + (2 * i * VECTORS + v) * W;
      store(panel + (i * VECTORS + v) * W, (Vec)((Words)load(pair) | (Words)load(pair + VECTORS * W) >> 16));
    }
  return true;
}

// As pack or pack_transposed, for one matrix whose depth is a multiple of TILE_UNROLL. Each panel keeps its place, and
// is narrowed if it can be. One more float for each follows the last, and is 1 if it was.
template <int VECTORS, bool TRANSPOSED, class Value>
AK_INLINE void pack_narrow(const Step& step, float* packed, Index depth, Index columns, Value value) {
  constexpr Index WIDTH = VECTORS * W;
  const Index panels = ceil_div(columns, WIDTH);
  Step alone = step;
  alone.thread = 0, alone.threads = 1;
  for_each<even>(step, panels, [&](Index panel) AK_LAMBDA {
    const Index first = panel * WIDTH, count = least(WIDTH, columns - first);
    float* place = packed + first * depth;
    const auto own = [&](Index batch, Index outer, Index inner, int lanes) AK_LAMBDA {
      return TRANSPOSED ? value(batch, first + outer, inner, lanes) : value(batch, outer, first + inner, lanes);
    };
    if constexpr (TRANSPOSED) pack_transposed<VECTORS>(alone, place, 1, depth, count, own);
    else pack<VECTORS>(alone, place, 1, depth, count, own);
    packed[panels * WIDTH * depth + panel] = narrow_panel<VECTORS>(place, depth);
  });
}

}  // namespace ak
