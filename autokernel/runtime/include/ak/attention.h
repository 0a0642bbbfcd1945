// Attention with an online softmax: the scores of one block of keys at a time, never the whole matrix.
#pragma once
#include "ak/reduce.h"
#include "ak/tile.h"

namespace ak {

// A maximum in one instruction. It passes over a NaN score, which reaches the result through its weight.
struct Greater {
  static AK_INLINE Vec combine(Vec a, Vec b) { return a > b ? a : b; }
};

// e^x for x <= 0. The product's rounding grows with -x, and so touches only weights that hardly count.
AK_INLINE Vec weight_of(Vec x) { return pow2(x * 1.44269504f); }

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

  // Turns a tile's products into weights in place, and brings what was summed before to the same scale.
  // Each loop takes all the rows, so that their chains of dependent instructions overlap.
  const auto soften = [&](Index batch, Index row, Index height, Index begin, Index count, float* peaks, Vec* totals,
                          float* sum) AK_LAMBDA {
    Vec highest[ROWS];
    for (Index r = 0; r < height; ++r) {
      float* const line = scores + r * BLOCK_KEYS;
      Vec high = splat(peaks[r]);
      const auto take = [&](Index key, Vec v) AK_LAMBDA {
        store(line + key, v);
        high = Greater::combine(v, high);
      };
      const Index whole = Plan::causal ? least(count, row + r + 1 - begin) : count;
      Index key = 0;
#pragma GCC unroll 2
      for (; key + W <= whole; key += W) take(key, score(batch, row + r, begin + key, W, load(line + key)));
      for_vectors(key, count, [&](Index key, int lanes) AK_LAMBDA {
        const Vec v = score(batch, row + r, begin + key, lanes, load(line + key));
        take(key, first_lanes(int(whole - key)) ? v : splat(-INF));
      });
      highest[r] = high;
    }
    float shifts[ROWS];
    for (Index r = 0; r < height; ++r) {
      const float peak = across_lanes<Greater>(highest[r]);
      shifts[r] = peak == -INF ? 0.f : peak;
      if (begin > 0) {
        const Vec rescale = weight_of(splat(peaks[r] - shifts[r]));
        totals[r] *= rescale;
        for (Index at = r * sums_stride; at < (r + 1) * sums_stride; at += W) store(sum + at, load(sum + at) * rescale);
      }
      peaks[r] = peak;
    }
    for (Index r = 0; r < height; ++r) {
      Vec total = totals[r];
#pragma GCC unroll 2
      for (float *line = scores + r * BLOCK_KEYS, *end = line + count; line < end; line += W) {
        const Vec weights = weight_of(load(line) - shifts[r]);
        store(line, weights);
        total += weights;
      }
      totals[r] = total;
    }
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
        soften(batch, row, height, begin, count, peaks + row - top, totals + row - top, sum);
        for (Index panel = 0; panel < all_value_panels; ++panel)
          multiply(height, [=](int r) AK_LAMBDA { return scores + r * BLOCK_KEYS; },
                   value_panels + (panel * plan.keys + begin) * WIDTH, count, sum + panel * WIDTH, sums_stride,
                   begin > 0);
      }

    float scales[Plan::block_rows];
    for (Index r = 0; r < bottom - top; ++r) {
      const float total = across_lanes<Sum>(totals[r]);
      scales[r] = total == 0.f ? 0.f : 1.f / total;  // a row with every key masked gives zeros
    }
    for (Index row = top; row < bottom; ++row) {
      const float scale = scales[row - top];
      const float* sum = sums + (row - top) * sums_stride;
      for_vectors(0, plan.columns, [&](Index column, int lanes) AK_LAMBDA {
        finish(batch, row, column, lanes, load(sum + column) * scale);
      });
    }
  });
}

}  // namespace ak
