// Attention with an online softmax: the scores of one block of keys at a time, never the whole matrix.
#pragma once
#include "ak/reduce.h"
#include "ak/tile.h"

namespace ak {

// `Plan` has these constants:
//   batches, rows, keys, depth, columns   queries are rows x depth, values are keys x columns
//   tile_rows, tile_vectors               the register tile
//   block_rows                            queries that share one pass over the keys; a multiple of tile_rows
//   block_panels                          panels of keys per pass
//   causal                                row i sees the keys up to i
//   sharing
// query(batch, row) points to a row. `keys` (depth x keys) and `values` come from pack<tile_vectors>.
// `scratch` is per thread: tile_rows * block_panels panel rows for scores, then block_rows padded rows of sums.
// score(batch, row, first_key, lanes, product) scales and masks.
// finish(batch, row, first_column, lanes, result) receives each vector of the result.
// With MASKED, the score is the scaled product plus a bias, and the last keys are skipped where that hides them.
// Where sizes vary, make them plain members, and pass a `plan` that holds them.
template <class Plan, bool MASKED = false, class Query, class Score, class Finish>
AK_INLINE void attention(const Step& step, Query query, const float* keys, const float* values, float* scratch,
                         Score score, Finish finish, const Plan plan = {}) {
  constexpr int ROWS = Plan::tile_rows, VECTORS = Plan::tile_vectors;
  constexpr Index WIDTH = VECTORS * W, BLOCK_KEYS = Plan::block_panels * WIDTH;
  const Index all_key_panels = ceil_div(plan.keys, WIDTH), all_value_panels = ceil_div(plan.columns, WIDTH);
  const Index blocks = ceil_div(plan.rows, Plan::block_rows), sums_stride = all_value_panels * WIDTH;
  float* const scores = scratch;
  float* const sums = scratch + ROWS * BLOCK_KEYS;

  const auto multiply = [](Index height, auto... arguments) AK_LAMBDA {
    at_height<Plan>(height, [&](auto rows) AK_LAMBDA { tile<rows, VECTORS>(arguments...); });
  };

  // The keys up to the last vector that a row sees. If a finite bias hides them all, they all have weight.
  const auto reach_of = [&](Index batch, Index row) AK_LAMBDA {
    if (Plan::causal) return least(row + 1, plan.keys);
    for (Index key = (plan.keys - 1) / W * W; MASKED && key >= 0; key -= W) {
      const int lanes = least(W, plan.keys - key);
      const Vec bias = lanes == W ? score(batch, row, key, W, Vec{}) : score(batch, row, key, lanes, Vec{});
      if (any_lane(first_lanes(lanes) & ~(bias <= -1e30f))) return key + lanes;
    }
    return Index{plan.keys};
  };

  // Turns one row of products into weights in place, and brings what was summed before to the same scale.
  const auto soften = [&](Index batch, Index row, Index begin, Index count, float* line, float& peak, Vec& total,
                          float* sum) AK_LAMBDA {
    Vec peaks = splat(peak);
    for_vectors(0, count, [&](Index key, int lanes) AK_LAMBDA {
      const Index seen = Plan::causal ? least(lanes, row + 1 - begin - key) : lanes;
      const Vec v = first_lanes(int(seen)) ? score(batch, row, begin + key, lanes, load(line + key)) : splat(-INF);
      store(line + key, v);
      peaks = v > peaks ? v : peaks;  // a NaN score reaches the result through its weight
    });
    const float new_peak = across_lanes<Max>(peaks), shift = new_peak == -INF ? 0.f : new_peak;
    if (begin > 0) {
      const Vec rescale = exp(splat(peak - shift));
      total *= rescale;
      for (Index column = 0; column < sums_stride; column += W) store(sum + column, load(sum + column) * rescale);
    }
    for (Index key = 0; key < count; key += W) {
      const Vec weights = exp(load(line + key) - shift);
      store(line + key, weights);
      total += weights;
    }
    peak = new_peak;
  };

  for_each<Plan::sharing>(step, plan.batches * blocks, [&](Index unit) {
    const Index batch = unit / blocks, top = unit % blocks * Plan::block_rows;
    const Index bottom = least(top + Plan::block_rows, plan.rows);
    const float* key_panels = keys + batch * all_key_panels * plan.depth * WIDTH;
    const float* value_panels = values + batch * all_value_panels * plan.keys * WIDTH;
    float peaks[Plan::block_rows];
    Vec totals[Plan::block_rows];
    Index reaches[ceil_div(Plan::block_rows, ROWS)] = {};
    for (Index r = 0; r < bottom - top; ++r) {
      peaks[r] = -INF, totals[r] = Vec{};
      if (const Index reach = reach_of(batch, top + r); reach > reaches[r / ROWS]) reaches[r / ROWS] = reach;
    }

    for (Index begin = 0; begin < plan.keys; begin += BLOCK_KEYS)
      for (Index row = top; row < bottom; row += ROWS) {
        const Index height = least(ROWS, bottom - row);
        const Index count = least(BLOCK_KEYS, reaches[(row - top) / ROWS] - begin);
        if (count <= 0) continue;
        float* sum = sums + (row - top) * sums_stride;
        for (Index key = 0; key < count; key += WIDTH)
          multiply(height, [=](int r) AK_LAMBDA { return query(batch, row + r); },
                   key_panels + (begin + key) * plan.depth, plan.depth, scores + key, BLOCK_KEYS, false);
        for (Index r = 0; r < height; ++r)
          soften(batch, row + r, begin, count, scores + r * BLOCK_KEYS, peaks[row + r - top], totals[row + r - top],
                 sum + r * sums_stride);
        for (Index panel = 0; panel < all_value_panels; ++panel)
          multiply(height, [=](int r) AK_LAMBDA { return scores + r * BLOCK_KEYS; },
                   value_panels + (panel * plan.keys + begin) * WIDTH, count, sum + panel * WIDTH, sums_stride,
                   begin > 0);
      }

    for (Index row = top; row < bottom; ++row) {
      const float total = across_lanes<Sum>(totals[row - top]);
      const float scale = total == 0.f ? 0.f : 1.f / total;  // a row with every key masked gives zeros
      const float* sum = sums + (row - top) * sums_stride;
      for_vectors(0, plan.columns, [&](Index column, int lanes) AK_LAMBDA {
        finish(batch, row, column, lanes, load(sum + column) * scale);
      });
    }
  });
}

}  // namespace ak
