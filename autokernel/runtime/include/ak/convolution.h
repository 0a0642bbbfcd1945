// A direct convolution: a product whose left rows are windows, read where they lie, padding included.
#pragma once
#include "ak/window.h"

namespace ak {

// Beside what window.h names, `Plan` has these constants:
//   groups, streams           `touches` visits `streams` addresses
//   joined                    the taps of a window's row are one run in memory, and never in the padding
//   tile_rows, tile_vectors   the register tile
//   last_rows                 a lower tile for the rows that are left over
//   block_rows                rows kept in cache together; a multiple of tile_rows
//   block_depth, prefetch     about the depth of one pass, and whether it fetches the weights of the next
// `packed` comes from pack<tile_vectors>. `sums` is per-thread scratch of block_rows * tile_vectors * W floats.
template <class Plan, class Pixel, class Finish, class Touches>
AK_INLINE void convolve(const Step& step, Index images, Pixel pixel, const float* packed, float* sums, Finish finish,
                        Touches touches) {
  using Down = typename Plan::Down;
  using Across = typename Plan::Across;
  constexpr int ROWS = Plan::tile_rows, VECTORS = Plan::tile_vectors;
  constexpr Index WIDTH = VECTORS * W, PANELS = ceil_div(Plan::columns, WIDTH);
  constexpr Index RUNS_ACROSS = Plan::joined ? 1 : Across::window, SEGMENTS = Down::window * RUNS_ACROSS;
  constexpr Index RUN = Plan::channels * (Across::window / RUNS_ACROSS), PANEL_FLOATS = SEGMENTS * RUN * WIDTH;
  // A pass takes a piece of a long run, or several short runs.
  constexpr Index PASS_DEPTH = least(RUN, ceil_div(RUN, 16 * ceil_div(RUN, Plan::block_depth)) * 16);
  constexpr Index PASS_SEGMENTS = ceil_div(SEGMENTS, ceil_div(SEGMENTS, ceil_div(Plan::block_depth, RUN)));
  constexpr Index MOST_LINES = ROWS * (Plan::streams * ceil_div(WIDTH, LINE) + ceil_div(PASS_DEPTH, LINE)) + Wanted::BATCH;
  constexpr bool SPREADS = PASS_SEGMENTS * (PASS_DEPTH / TILE_UNROLL) * Wanted::BATCH >= MOST_LINES / 2;

  const auto find_run = [=](Index group, uint64_t row, Index segment) AK_LAMBDA {
    const Index y = row / Across::results % Down::results * Down::stride + segment / RUNS_ACROSS * Down::dilation;
    const Index x = row % Across::results * Across::stride + segment % RUNS_ACROSS * Across::dilation;
    if (Down::is_padding(y) || Across::is_padding(x)) return &ZEROS<RUN>[0];
    const Index image = row / (Down::results * Across::results);
    return pixel(image, y - Down::padding, x - Across::padding) + group * Plan::channels;
  };

  Index last_top = -1;
  for_patches<Plan>(step, Plan::groups, images * Down::results * Across::results, [&](const Patch& patch) {
    const Index group = Plan::groups > 1 ? patch.group : 0;
    const bool fresh_block = patch.top != last_top || patch.panel == 0;
    last_top = patch.top;
    const Index begin = patch.panel * WIDTH, end = least(begin + WIDTH, Plan::columns);
    const float* const panel = packed + (group * PANELS + patch.panel) * PANEL_FLOATS;
    for (Index segment = 0; segment < SEGMENTS; segment += PASS_SEGMENTS)
      for (Index k = 0; k < RUN; k += PASS_DEPTH) {
        const Index segments = least(PASS_SEGMENTS, SEGMENTS - segment), depth = least(PASS_DEPTH, RUN - k);
        const Index done = segment * RUN + k, steps = segments * depth;
        const bool last_pass = done + steps == SEGMENTS * RUN;
        const bool wraps = last_pass && patch.panel == PANELS - 1 && !patch.ends_share && Plan::groups == 1;
        const char* ahead = (const char*)(wraps ? packed : panel + (done + steps) * WIDTH);
        for (Index top = patch.top; top < patch.bottom; top += ROWS, ahead += steps * FETCHED<Plan>) {
          const Index rows = least(ROWS, patch.bottom - top);
          const float* runs[PASS_SEGMENTS][ROWS];
          for (int r = 0; r < ROWS; ++r)
            for (Index s = 0; s < segments; ++s) runs[s][r] = find_run(group, top + least(r, rows - 1), segment + s) + k;
          const void* lines[MOST_LINES];
          const void** line = lines;
          const auto want = [&](const void* address) AK_LAMBDA {
            if (SPREADS) *line++ = address;
            else fetch(address);
          };
          if (Plan::prefetch && last_pass)
            for (Index r = 0; r < rows; ++r)
              for (Index column = begin; column < end; column += LINE) touches(group, top + r, column, want);
          if (Plan::prefetch && PASS_SEGMENTS == 1 && fresh_block)  // later panels find the rows in cache
            for (Index row = top + ROWS; row < least(top + 2 * ROWS, patch.bottom); ++row) {
              const float* const run = find_run(group, row, segment) + k;
              for (Index at = 0; at < depth; at += LINE) want(run + at);
            }
          for (int spare = 0; spare < Wanted::BATCH; ++spare) line[spare] = lines;
          float* const sum = sums + (done == 0 && last_pass ? 0 : top - patch.top) * WIDTH;
          tile_for<Plan>(rows)(runs[0], segments, depth, panel + done * WIDTH, sum, done > 0, ahead, {lines, line});
          if (last_pass)
            for_columns<Plan::columns>(begin, end, [&](Index column, int lanes) AK_LAMBDA {
              for (Index r = 0; r < rows; ++r) finish(group, top + r, column, lanes, load(sum + r * WIDTH + column - begin));
            });
        }
      }
  });
}

}  // namespace ak
