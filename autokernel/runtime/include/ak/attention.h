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
template <class Plan, class Query, class Score, class Finish>
AK_INLINE void attention(const Step& step, Query query, const float* keys, const float* values, float* scratch,
                         Score score, Finish finish) {
  constexpr int ROWS = Plan::tile_rows, VECTORS = Plan::tile_vectors, LAST_ROWS = Plan::rows % ROWS;
  constexpr Index WIDTH = VECTORS * W, BLOCK_KEYS = Plan::block_panels * WIDTH;
  constexpr Index KEY_PANELS = ceil_div(Plan::keys, WIDTH), VALUE_PANELS = ceil_div(Plan::columns, WIDTH);
  constexpr Index BLOCKS = ceil_div(Plan::rows, Plan::block_rows), SUMS_STRIDE = VALUE_PANELS * WIDTH;
  float* const scores = scratch;
  float* const sums = scratch + ROWS * BLOCK_KEYS;

  const auto multiply = [](Index height, auto... arguments) AK_LAMBDA {
    if (LAST_ROWS == 0 || height == ROWS) tile<ROWS, VECTORS>(arguments...);
    else if constexpr (LAST_ROWS > 0) tile<LAST_ROWS, VECTORS>(arguments...);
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
      for (Index column = 0; column < SUMS_STRIDE; column += W) store(sum + column, load(sum + column) * rescale);
    }
    for (Index key = 0; key < count; key += W) {
      const Vec weights = exp(load(line + key) - shift);
      store(line + key, weights);
      total += weights;
    }
    peak = new_peak;
  };

  for_each<Plan::sharing>(step, Plan::batches * BLOCKS, [&](Index unit) {
    const Index batch = unit / BLOCKS, top = unit % BLOCKS * Plan::block_rows;
    const Index bottom = least(top + Plan::block_rows, Plan::rows);
    const float* key_panels = keys + batch * KEY_PANELS * Plan::depth * WIDTH;
    const float* value_panels = values + batch * VALUE_PANELS * Plan::keys * WIDTH;
    float peaks[Plan::block_rows];
    Vec totals[Plan::block_rows];
    for (Index r = 0; r < bottom - top; ++r) peaks[r] = -INF, totals[r] = Vec{};

    for (Index begin = 0; begin < Plan::keys; begin += BLOCK_KEYS)
      for (Index row = top; row < bottom; row += ROWS) {
        const Index height = least(ROWS, bottom - row);
        const Index count = least(BLOCK_KEYS, (Plan::causal ? least(row + height, Plan::keys) : Plan::keys) - begin);
        if (count <= 0) continue;
        float* sum = sums + (row - top) * SUMS_STRIDE;
        for (Index key = 0; key < count; key += WIDTH)
          multiply(height, [=](int r) AK_LAMBDA { return query(batch, row + r); },
                   key_panels + (begin + key) * Plan::depth, Plan::depth, scores + key, BLOCK_KEYS, false);
        for (Index r = 0; r < height; ++r)
          soften(batch, row + r, begin, count, scores + r * BLOCK_KEYS, peaks[row + r - top], totals[row + r - top],
                 sum + r * SUMS_STRIDE);
        for (Index panel = 0; panel < VALUE_PANELS; ++panel)
          multiply(height, [=](int r) AK_LAMBDA { return scores + r * BLOCK_KEYS; },
                   value_panels + (panel * Plan::keys + begin) * WIDTH, count, sum + panel * WIDTH, SUMS_STRIDE,
                   begin > 0);
      }

    for (Index row = top; row < bottom; ++row) {
      const float total = across_lanes<Sum>(totals[row - top]);
      const float scale = total == 0.f ? 0.f : 1.f / total;  // a row with every key masked gives zeros
      const float* sum = sums + (row - top) * SUMS_STRIDE;
      for_vectors(0, Plan::columns, [&](Index column, int lanes) AK_LAMBDA {
        finish(batch, row, column, lanes, load(sum + column) * scale);
      });
    }
  });
}

}  // namespace ak
