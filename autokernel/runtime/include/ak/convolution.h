// A direct convolution: a product whose left rows are windows, read where they lie, padding included.
#pragma once
#include "ak/window.h"

namespace ak {

// sums[ROWS][VECTORS * W] (+)= rows x panel, where row r is the runs of `depth` floats at runs[s * PITCH + r].
// Meanwhile it fetches AHEAD bytes from `ahead` per step of depth.
template <int ROWS, int VECTORS, int PITCH, int AHEAD>
__attribute__((noinline)) void window_tile(const float* const* runs, Index segments, Index depth, const float* panel,
                                           float* sums, bool accumulate, const char* ahead) {
  Vec totals[ROWS][VECTORS];
#pragma GCC unroll 32
  for (int i = 0; i < ROWS * VECTORS; ++i) totals[i / VECTORS][i % VECTORS] = Vec{};
#pragma GCC unroll 1
  for (; segments > 0; --segments, runs += PITCH) {
    const float* column = runs[0];
    Index offsets[ROWS];
#pragma GCC unroll 16
    for (int r = 0; r < ROWS; ++r) offsets[r] = (intptr_t(runs[r]) - intptr_t(column)) >> 2;
    const auto multiply = [&](int steps) AK_LAMBDA {
      asm("" : "+r"(column));  // or GCC rebuilds each row's address inside the loop
#pragma GCC unroll 64
      for (int line = 0; line < steps * AHEAD; line += 64) __builtin_prefetch(ahead + line, 0, 2);
#pragma GCC unroll 16
      for (int k = 0; k < steps; ++k) {
        Vec right[VECTORS];
#pragma GCC unroll 16
        for (int v = 0; v < VECTORS; ++v) right[v] = load(panel + (k * VECTORS + v) * W);
#pragma GCC unroll 16
        for (int r = 0; r < ROWS; ++r) {
          const Vec broadcast = splat(column[offsets[r] + k]);
#pragma GCC unroll 16
          for (int v = 0; v < VECTORS; ++v) totals[r][v] = add_product(totals[r][v], broadcast, right[v]);
        }
      }
      column += steps, panel += steps * VECTORS * W, ahead += steps * AHEAD;
    };
#pragma GCC unroll 1
    for (Index rounds = depth / TILE_UNROLL; rounds > 0; --rounds) multiply(TILE_UNROLL);
#pragma GCC unroll 1
    for (Index k = depth % TILE_UNROLL; k > 0; --k) multiply(1);
  }
#pragma GCC unroll 32
  for (int i = 0; i < ROWS * VECTORS; ++i) {
    const Vec total = totals[i / VECTORS][i % VECTORS];
    store(sums + i * W, accumulate ? total + load(sums + i * W) : total);
  }
}

// Beside what window.h names, `Plan` has these constants:
//   groups
//   joined                    the taps of a window's row are one run in memory, and never in the padding
//   tile_rows, tile_vectors   the register tile
//   last_rows                 a lower tile for the rows that are left over
//   block_rows                rows kept in cache together; a multiple of tile_rows
//   block_depth, prefetch     about the depth of one pass, and whether it fetches the weights of the next
// `packed` comes from pack<tile_vectors>. `sums` is per-thread scratch of block_rows * tile_vectors * W floats.
template <class Plan, class Pixel, class Finish, class Fetch>
AK_INLINE void convolve(const Step& step, Index images, Pixel pixel, const float* packed, float* sums, Finish finish,
                        Fetch fetch) {
  using Down = typename Plan::Down;
  using Across = typename Plan::Across;
  constexpr int ROWS = Plan::tile_rows, VECTORS = Plan::tile_vectors;
  constexpr Index WIDTH = VECTORS * W, PANELS = ceil_div(Plan::columns, WIDTH);
  constexpr Index RUNS_ACROSS = Plan::joined ? 1 : Across::window, SEGMENTS = Down::window * RUNS_ACROSS;
  constexpr Index RUN = Plan::channels * (Across::window / RUNS_ACROSS), PANEL_FLOATS = SEGMENTS * RUN * WIDTH;
  // A pass takes a piece of a long run, or several short runs.
  constexpr Index PASS_DEPTH = least(RUN, ceil_div(RUN, 16 * ceil_div(RUN, Plan::block_depth)) * 16);
  constexpr Index PASS_SEGMENTS = ceil_div(SEGMENTS, ceil_div(SEGMENTS, ceil_div(Plan::block_depth, RUN)));
  constexpr int AHEAD = Plan::prefetch ? ceil_div(WIDTH * 4, Plan::block_rows / ROWS) : 0;

  const auto find_run = [=](Index group, uint64_t row, Index segment) AK_LAMBDA {
    const Index y = row / Across::results % Down::results * Down::stride + segment / RUNS_ACROSS * Down::dilation;
    const Index x = row % Across::results * Across::stride + segment % RUNS_ACROSS * Across::dilation;
    if ((Down::padding && !Down::holds(y - Down::padding)) || (Across::padding && !Across::holds(x - Across::padding)))
      return &ZEROS<RUN>[0];
    const Index image = row / (Down::results * Across::results);
    return pixel(image, y - Down::padding, x - Across::padding) + group * Plan::channels;
  };

  for_patches<Plan>(step, Plan::groups, images * Down::results * Across::results, [&](const Patch& patch) {
    const Index group = Plan::groups > 1 ? patch.group : 0;
    const Index begin = patch.panel * WIDTH, end = least(begin + WIDTH, Plan::columns);
    const float* const panel = packed + (group * PANELS + patch.panel) * PANEL_FLOATS;
    for (Index segment = 0; segment < SEGMENTS; segment += PASS_SEGMENTS)
      for (Index k = 0; k < RUN; k += PASS_DEPTH) {
        const Index segments = least(PASS_SEGMENTS, SEGMENTS - segment), depth = least(PASS_DEPTH, RUN - k);
        const Index done = segment * RUN + k, steps = segments * depth;
        const bool last_pass = done + steps == SEGMENTS * RUN;
        const bool wraps = last_pass && patch.panel == PANELS - 1 && !patch.ends_share && Plan::groups == 1;
        const char* ahead = (const char*)(wraps ? packed : panel + (done + steps) * WIDTH);
        for (Index top = patch.top; top < patch.bottom; top += ROWS, ahead += steps * AHEAD) {
          const Index rows = least(ROWS, patch.bottom - top);
          const float* runs[PASS_SEGMENTS][ROWS];
          for (int r = 0; r < ROWS; ++r)
            for (Index s = 0; s < segments; ++s) runs[s][r] = find_run(group, top + least(r, rows - 1), segment + s) + k;
          if (last_pass && Plan::prefetch)
            for (Index r = 0; r < rows; ++r)
              for (Index column = begin; column < end; column += 16) fetch(group, top + r, column);
          float* const sum = sums + (done == 0 && last_pass ? 0 : top - patch.top) * WIDTH;
          const auto multiply = rows <= Plan::last_rows ? window_tile<Plan::last_rows, VECTORS, ROWS, AHEAD>
                                                        : window_tile<ROWS, VECTORS, ROWS, AHEAD>;
          multiply(runs[0], segments, depth, panel + done * WIDTH, sum, done > 0, ahead);
          if (last_pass)
            for_vectors(begin, end, [&](Index column, int lanes) AK_LAMBDA {
              for (Index r = 0; r < rows; ++r)
                finish(group, top + r, column, Plan::columns % W ? lanes : W, load(sum + r * WIDTH + column - begin));
            });
        }
      }
  });
}

}  // namespace ak
