// A blocked matrix product on a packed right side, with a fused epilogue. Convolutions use it too.
#pragma once
#include "ak/tile.h"

namespace ak {

template <class Plan>
constexpr Index usual_rows() {
  if constexpr (ROWS_VARY<Plan>) return Plan::usual_rows;
  else return Plan::rows;
}

// `Plan` has these constants:
//   batches, rows, columns    the result's shape
//   segments, depth           a left row is `segments` runs of `depth` consecutive floats
//   tile_rows, tile_vectors   the register tile
//   block_rows                rows kept in cache together; a multiple of tile_rows
//   block_panels              panels that share one pass over a block of rows
//   block_depth               the depth of one pass
//   prefetch, sharing
// left(batch, row, segment) points to a run. `packed` comes from pack<tile_vectors>. `sums` is per-thread
// scratch of block_rows * block_panels * tile_vectors * W floats.
// finish(batch, row, first_column, lanes, sum) receives each vector of the product.
// Where sizes vary, make batches, rows, columns or depth plain members, and pass a `plan` that holds them.
// Varying rows need one more constant, `usual_rows`, by which the prefetching is paced.
// With NARROW, `packed` comes from pack_narrow, and block_depth is a multiple of TILE_UNROLL.
template <class Plan, bool NARROW = false, class Left, class Finish>
AK_INLINE void matmul(const Step& step, Left left, const float* packed, float* sums, Finish finish,
                      const Plan plan = {}) {
  constexpr int ROWS = Plan::tile_rows, VECTORS = Plan::tile_vectors;
  constexpr Index WIDTH = VECTORS * W, SUMS_STRIDE = Plan::block_panels * WIDTH;
  const Index all_panels = ceil_div(plan.columns, WIDTH), blocks = ceil_div(plan.rows, Plan::block_rows);
  const Index panel_floats = Plan::segments * plan.depth * WIDTH;
  // The tiles of a block share the work of fetching the next piece of the packed matrix.
  constexpr Index TILES = ceil_div(least(Plan::block_rows, usual_rows<Plan>()), ROWS);
  constexpr int AHEAD = Plan::prefetch ? ceil_div(WIDTH * 4, TILES) : 0, HALF_AHEAD = ceil_div(AHEAD, 2);
  const float* narrowed = packed + all_panels * panel_floats;

  const auto multiply_block = [&](Index batch, Index top, Index bottom, Index first_panel, Index panels) {
    const float* group = packed + (batch * all_panels + first_panel) * panel_floats;
    for (Index segment = 0; segment < Plan::segments; ++segment)
      for (Index k = 0; k < plan.depth; k += Plan::block_depth) {
        const Index depth = least(Plan::block_depth, plan.depth - k), done = segment * plan.depth + k;
        const bool last_pass = done + depth == Plan::segments * plan.depth;
        for (Index panel = 0; panel < panels; ++panel) {
          const bool is_narrow = NARROW && narrowed[first_panel + panel];
          const float* next_pass = group + (last_pass ? panels * panel_floats : (done + depth) * WIDTH >> is_narrow);
          const float* piece = group + panel * panel_floats + (done * WIDTH >> is_narrow);
          const char* next = (const char*)(panel + 1 < panels ? piece + panel_floats : next_pass);
          for (Index row = top, fetched = 0; row < bottom; row += ROWS, fetched += fetched < TILES - 1) {
            const auto rows = [=](int r) AK_LAMBDA { return left(batch, row + r, segment) + k; };
            float* target = sums + (row - top) * SUMS_STRIDE + panel * WIDTH;
            at_height<Plan>(least(ROWS, bottom - row), [&](auto height) AK_LAMBDA {
              if constexpr (NARROW)
                if (is_narrow)
                  return tile<height, VECTORS, HALF_AHEAD, true>(rows, piece, depth, target, SUMS_STRIDE, done > 0,
                                                                 next + fetched * depth * HALF_AHEAD);
              tile<height, VECTORS, AHEAD>(rows, piece, depth, target, SUMS_STRIDE, done > 0,
                                           next + fetched * depth * AHEAD);
            });
          }
        }
      }
  };

  const Index units = plan.batches * blocks * all_panels;
  const Index grain = least(Plan::block_panels, ceil_div(units, 8 * step.threads));
  share<Plan::sharing>(step, units, grain, [&](Index unit, Index end) {
    while (unit < end) {
      const Index batch = unit / (blocks * all_panels), first_panel = unit % all_panels;
      const Index top = unit / all_panels % blocks * Plan::block_rows;
      const Index bottom = least(top + Plan::block_rows, plan.rows);
      const Index panels = least(least(Plan::block_panels, all_panels - first_panel), end - unit);
      multiply_block(batch, top, bottom, first_panel, panels);
      const Index begin = first_panel * WIDTH, stop = least(begin + panels * WIDTH, plan.columns);
      for (Index row = top; row < bottom; ++row) {
        const float* sum = sums + (row - top) * SUMS_STRIDE;
        for_vectors(begin, stop, [&](Index column, int lanes) AK_LAMBDA {
          finish(batch, row, column, plan.columns % W ? lanes : W, load(sum + column - begin));
        });
      }
      unit += panels;
    }
  });
}

}  // namespace ak
