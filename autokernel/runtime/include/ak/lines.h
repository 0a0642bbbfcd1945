// A direct convolution: a product whose rows are the pixels of lines, with a window's whole sum in registers.
#pragma once
#include "ak/tile.h"
#include "ak/transpose.h"

namespace ak {

// One run of a window: where it lies for the first pixel of a phase, and its rows of a panel.
struct Tap {
  const float* left;
  const float* right;
};

// The sums of tile_rows pixels of one phase, from its pixel `first` on.
template <class Plan>
__attribute__((noinline)) void line_tile(const Tap* taps, const Tap* end, Index first, float* sums) {
  constexpr int ROWS = Plan::tile_rows, VECTORS = Plan::tile_vectors;
  Vec totals[ROWS][VECTORS];
#pragma GCC unroll 32
  for (int i = 0; i < ROWS * VECTORS; ++i) totals[i / VECTORS][i % VECTORS] = Vec{};
  for (; taps < end; ++taps) {
    const float* left = taps->left + first * Plan::pixel_stride;
    const float* right = taps->right;
#pragma GCC unroll 3
    for (Index k = 0; k < Plan::depth; ++k, ++left, right += VECTORS * W) {
      asm("" : "+r"(left));  // or GCC keeps the elements that windows share, and spills the sums
      Vec columns[VECTORS];
#pragma GCC unroll 16
      for (int v = 0; v < VECTORS; ++v) columns[v] = load(right + v * W);
#pragma GCC unroll 32
      for (int r = 0; r < ROWS; ++r) {
        const Vec broadcast = splat(left[r * Plan::pixel_stride]);
#pragma GCC unroll 16
        for (int v = 0; v < VECTORS; ++v) totals[r][v] = add_product(totals[r][v], broadcast, columns[v]);
      }
    }
  }
#pragma GCC unroll 32
  for (int i = 0; i < ROWS * VECTORS; ++i)
    store(sums + (i / VECTORS * Plan::phases * VECTORS + i % VECTORS) * W, totals[i / VECTORS][i % VECTORS]);
}

// Hands on the sums of the pixels [top, top + count) and the columns [begin, end).
template <class Plan, class Finish>
AK_INLINE void finish_pixels(const float* sums, Index top, Index count, Index begin, Index end, Finish finish) {
  constexpr Index WIDTH = Plan::tile_vectors * W;
  if constexpr (Plan::along_pixels) {
    for (Index column = begin; column < end; column += W, sums += W) {
      Vec turned[W][Plan::block_rows / W | 1];  // an odd length spreads them over the cache's sets
      for (Index row = 0; row < count; row += W)
        transpose([&](int i) AK_LAMBDA { return load(sums + (row + i) * WIDTH); },
                  [&](int j, Vec pixels) AK_LAMBDA { turned[j][row / W] = pixels; });
      for (Index j = 0; j < least(W, end - column); ++j)
        for_vectors(0, count, [&](Index row, int lanes) AK_LAMBDA {
          finish(column + j, top + row, lanes, turned[j][uint64_t(row) / W]);
        });
    }
  } else {
    for (Index row = 0; row < count; ++row, sums += WIDTH)
      for_vectors(begin, end, [&](Index column, int lanes) AK_LAMBDA {
        finish(top + row, column, Plan::columns % W ? lanes : W, load(sums + column - begin));
      });
  }
}

// `Plan` has these constants:
//   batches, planes, lines, width, columns   the result's shape
//   segments, depth            a window is `segments` runs of `depth` consecutive floats
//   phases, pixel_stride       pixels `phases` apart take the same segments, which lie `pixel_stride` floats apart
//   tile_rows, tile_vectors    the register tile. No phase of a piece is shorter, unless it is empty
//   block_lines, pieces        a thread takes this many whole lines at a time, or one of this many pieces of a line
//   block_rows                 the most pixels in that, rounded up to whole vectors
//   along_pixels, sharing
// left(batch, plane, line, phase, segment, take) calls take(run) if the phase takes the segment. `packed` comes from
// pack<tile_vectors>. `sums` is per-thread scratch of block_rows * tile_vectors * W floats. Each vector goes to
// finish(batch, plane, pixel, first_column, lanes, sum), or if `along_pixels` to
// finish(batch, plane, column, first_pixel, lanes, sum).
template <class Plan, class Left, class Finish>
AK_INLINE void convolve_lines(const Step& step, Left left, const float* packed, float* sums, Finish finish) {
  constexpr Index ROWS = Plan::tile_rows, WIDTH = Plan::tile_vectors * W, PHASES = Plan::phases;
  constexpr Index PANELS = ceil_div(Plan::columns, WIDTH), BLOCKS = ceil_div(Plan::lines, Plan::block_lines);
  constexpr Index ROUNDS = Plan::width / PHASES, UNITS = Plan::planes * BLOCKS * Plan::pieces;

  for_each<Plan::sharing>(step, Plan::batches * UNITS * PANELS, [&](Index unit) {
    const Index panel = unit % PANELS, place = unit / PANELS % UNITS, batch = unit / (PANELS * UNITS);
    const Index piece = place % Plan::pieces, plane = place / (Plan::pieces * BLOCKS);
    const Index top = place / Plan::pieces % BLOCKS * Plan::block_lines;
    const Index lines = least(Plan::block_lines, Plan::lines - top), skipped = ROUNDS * piece / Plan::pieces;
    const Index stop = piece + 1 < Plan::pieces ? ROUNDS * (piece + 1) / Plan::pieces * PHASES : Plan::width;
    const Index pixels = stop - skipped * PHASES;
    const float* right = packed + (batch * PANELS + panel) * Plan::segments * Plan::depth * WIDTH;
    for (Index line = 0; line < lines; ++line)
#pragma GCC unroll 2
      for (Index phase = 0; phase < least(PHASES, Plan::width); ++phase) {
        Tap taps[Plan::segments], *end = taps;
#pragma GCC unroll 64
        for (Index segment = 0; segment < Plan::segments; ++segment)
          left(batch, plane, top + line, phase, segment,
               [&](const float* run) AK_LAMBDA { *end++ = {run, right + segment * Plan::depth * WIDTH}; });
        const Index count = ceil_div(pixels - phase, PHASES);
        for (Index done = 0; done < count; done += ROWS) {
          const Index first = least(done, count - ROWS);  // the last tile overlaps the one before
          line_tile<Plan>(taps, end, skipped + first, sums + (line * pixels + first * PHASES + phase) * WIDTH);
        }
      }
    finish_pixels<Plan>(sums, top * Plan::width + skipped * PHASES, lines * pixels, panel * WIDTH,
                        least((panel + 1) * WIDTH, Plan::columns),
                        [&](Index outer, Index first, int lanes, Vec sum) AK_LAMBDA {
                          finish(batch, plane, outer, first, lanes, sum);
                        });
  });
}

}  // namespace ak
