// A blocked matrix product on a packed right side, with a fused epilogue. Convolutions use it too.
#pragma once
#include "ak/tile.h"

namespace ak {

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
template <class Plan, class Left, class Finish>
AK_INLINE void matmul(const Step& step, Left left, const float* packed, float* sums, Finish finish) {
  constexpr int ROWS = Plan::tile_rows, VECTORS = Plan::tile_vectors, LAST_ROWS = Plan::rows % ROWS;
  constexpr Index WIDTH = VECTORS * W, SUMS_STRIDE = Plan::block_panels * WIDTH;
  constexpr Index PANELS = ceil_div(Plan::columns, WIDTH), BLOCKS = ceil_div(Plan::rows, Plan::block_rows);
  constexpr Index PANEL_FLOATS = Plan::segments * Plan::depth * WIDTH;
  // The tiles of a block share the work of fetching the next piece of the packed matrix.
  constexpr Index TILES = ceil_div(least(Plan::block_rows, Plan::rows), ROWS);
  constexpr int AHEAD = Plan::prefetch ? ceil_div(WIDTH * 4, TILES) : 0;

  const auto multiply_block = [&](Index batch, Index top, Index bottom, Index first_panel, Index panels) {
    const float* group = packed + (batch * PANELS + first_panel) * PANEL_FLOATS;
    for (Index segment = 0; segment < Plan::segments; ++segment)
      for (Index k = 0; k < Plan::depth; k += Plan::block_depth) {
        const Index depth = least(Plan::block_depth, Plan::depth - k), done = segment * Plan::depth + k;
        const bool last_pass = done + depth == Plan::segments * Plan::depth;
        const float* next_pass = group + (last_pass ? panels * PANEL_FLOATS : (done + depth) * WIDTH);
        for (Index panel = 0; panel < panels; ++panel) {
          const float* piece = group + panel * PANEL_FLOATS + done * WIDTH;
          const char* ahead = (const char*)(panel + 1 < panels ? piece + PANEL_FLOATS : next_pass);
          for (Index row = top; row < bottom; row += ROWS, ahead += depth * AHEAD) {
            const auto rows = [=](int r) AK_LAMBDA { return left(batch, row + r, segment) + k; };
            float* target = sums + (row - top) * SUMS_STRIDE + panel * WIDTH;
            if (LAST_ROWS == 0 || row + ROWS <= bottom)
              tile<ROWS, VECTORS, AHEAD>(rows, piece, depth, target, SUMS_STRIDE, done > 0, ahead);
            else if constexpr (LAST_ROWS > 0)
              tile<LAST_ROWS, VECTORS, AHEAD>(rows, piece, depth, target, SUMS_STRIDE, done > 0, ahead);
          }
        }
      }
  };

  constexpr Index UNITS = Plan::batches * BLOCKS * PANELS;
  const Index grain = least(Plan::block_panels, ceil_div(UNITS, 8 * step.threads));
  share<Plan::sharing>(step, UNITS, grain, [&](Index unit, Index end) {
    while (unit < end) {
      const Index batch = unit / (BLOCKS * PANELS), first_panel = unit % PANELS;
      const Index top = unit / PANELS % BLOCKS * Plan::block_rows, bottom = least(top + Plan::block_rows, Plan::rows);
      const Index panels = least(least(Plan::block_panels, PANELS - first_panel), end - unit);
      multiply_block(batch, top, bottom, first_panel, panels);
      const Index begin = first_panel * WIDTH, stop = least(begin + panels * WIDTH, Plan::columns);
      for (Index row = top; row < bottom; ++row) {
        const float* sum = sums + (row - top) * SUMS_STRIDE;
        for_vectors(begin, stop, [&](Index column, int lanes) AK_LAMBDA {
          finish(batch, row, column, Plan::columns % W ? lanes : W, load(sum + column - begin));
        });
      }
      unit += panels;
    }
  });
}

}  // namespace ak
