// A direct convolution of channels-first images: pixels run along the lanes, so nothing is transposed.
//
// `Plan` has the types Down and Across of window.h, with a stride of 1 across, and these constants:
//   groups, channels, columns    each group has `channels` inputs and `columns` results
//   tile_columns, tile_vectors   the register tile
//   band, piece                  a thread takes this many lines of results at a time, and this much of each
//   pitch                        `piece` plus the window's reach. Both are multiples of 16
//   sharing
#pragma once
#include "ak/window.h"

namespace ak {

template <class Plan>
constexpr Index PLANAR_DEPTH = Plan::channels * Plan::Down::window * Plan::Across::window;
template <class Plan>
constexpr Index PLANAR_TILES = ceil_div(Plan::columns, Plan::tile_columns);
template <class Plan>
constexpr Index BAND_HEIGHT = (Plan::band - 1) * Plan::Down::stride + (Plan::Down::window - 1) * Plan::Down::dilation + 1;

// As [group][tile][channel][tap][tile_columns]. value(group, tap * channels + channel, column) gives a weight.
template <class Plan, class Value>
AK_INLINE void pack_planar(const Step& step, float* packed, Value value) {
  constexpr Index DEPTH = PLANAR_DEPTH<Plan>, TILES = PLANAR_TILES<Plan>, TAPS = DEPTH / Plan::channels;
  for_each<even>(step, Plan::groups * TILES, [&](Index unit) {
    float* target = packed + unit * DEPTH * Plan::tile_columns;
    for (Index k = 0; k < DEPTH; ++k)
      for (Index column = unit % TILES * Plan::tile_columns, i = 0; i < Plan::tile_columns; ++i, ++column)
        *target++ = column < Plan::columns ? value(unit / TILES, k % TAPS * Plan::channels + k / TAPS, column) : 0.f;
  });
}

// sums[tile_columns][tile_vectors], for the vectors whose windows start at `corners` in the staged band.
template <class Plan>
__attribute__((noinline)) void planar_tile(const float* band, const Index* corners, const float* weights, Vec* sums) {
  using Down = typename Plan::Down;
  using Across = typename Plan::Across;
  constexpr int COLUMNS = Plan::tile_columns, VECTORS = Plan::tile_vectors;
  Vec totals[COLUMNS][VECTORS];
#pragma GCC unroll 32
  for (int i = 0; i < COLUMNS * VECTORS; ++i) totals[i / VECTORS][i % VECTORS] = Vec{};
#pragma GCC unroll 1
  for (Index channel = 0; channel < Plan::channels; ++channel, band += BAND_HEIGHT<Plan> * Plan::pitch)
#pragma GCC unroll 1
    for (Index i = 0; i < Down::window; ++i) {
      const float* line = band + i * Down::dilation * Plan::pitch;
#pragma GCC unroll 3
      for (Index j = 0; j < Across::window; ++j, weights += COLUMNS) {
        Vec pixels[VECTORS];
#pragma GCC unroll 16
        for (int v = 0; v < VECTORS; ++v) pixels[v] = load(line + corners[v] + j * Across::dilation);
#pragma GCC unroll 16
        for (int c = 0; c < COLUMNS; ++c) {
          const Vec weight = splat(weights[c]);
#pragma GCC unroll 16
          for (int v = 0; v < VECTORS; ++v) totals[c][v] = add_product(totals[c][v], weight, pixels[v]);
        }
      }
    }
#pragma GCC unroll 32
  for (int i = 0; i < COLUMNS * VECTORS; ++i) sums[i] = totals[i / VECTORS][i % VECTORS];
}

// Copies what `lines` lines of results read, with zeros for the padding. `top` and `left` may lie in that.
template <class Plan, class Read>
AK_INLINE void stage_band(float* band, Index top, Index left, Index lines, Read read) {
  const Index height = BAND_HEIGHT<Plan> - (Plan::band - lines) * Plan::Down::stride;
  const Index begin = left < 0 ? 0 : left, end = least(left + Plan::pitch, Plan::Across::size);
  for (Index channel = 0; channel < Plan::channels; ++channel)
    for (Index i = 0; i < height; ++i) {
      float* const line = band + (channel * BAND_HEIGHT<Plan> + i) * Plan::pitch;
      const auto clear = [&](Index x, int) AK_LAMBDA { store(line + x, Vec{}); };
      if (!Plan::Down::holds(top + i) || begin >= end) {
        for_vectors(0, Plan::pitch, clear);
        continue;
      }
      for_vectors(0, ceil_div(begin - left, W) * W, clear);
      for_vectors((end - left) / W * W, Plan::pitch, clear);
      for_vectors(begin, end, [&](Index x, int lanes) AK_LAMBDA {
        store(line + x - left, read(channel, top + i, x, lanes), lanes);
      });
    }
}

// read(image, channel of all groups, y, first_x, lanes) gives inputs, and results go to
// finish(group, image, column, y, first_x, lanes, sum). `band` is per-thread scratch of channels * BAND_HEIGHT * pitch.
template <class Plan, class Read, class Finish>
AK_INLINE void convolve_planar(const Step& step, Index images, Read read, const float* packed, float* band,
                               Finish finish) {
  using Down = typename Plan::Down;
  using Across = typename Plan::Across;
  constexpr Index BANDS = ceil_div(Down::results, Plan::band), PIECES = ceil_div(Across::results, Plan::piece);
  constexpr Index COLUMNS = Plan::tile_columns, VECTORS = Plan::tile_vectors, TILES = PLANAR_TILES<Plan>;

  for_each<Plan::sharing>(step, images * Plan::groups * BANDS * PIECES, [&](Index unit) {
    const Index image = unit / (Plan::groups * BANDS * PIECES), group = unit / (BANDS * PIECES) % Plan::groups;
    const Index top = unit / PIECES % BANDS * Plan::band, left = unit % PIECES * Plan::piece;
    const Index lines = least(Plan::band, Down::results - top), width = least(Plan::piece, Across::results - left);
    stage_band<Plan>(band, top * Down::stride - Down::padding, left - Across::padding, lines,
                     [&](Index channel, Index y, Index x, int lanes) AK_LAMBDA {
                       return read(image, group * Plan::channels + channel, y, x, lanes);
                     });
    for (Index tile = 0; tile < TILES; ++tile)
      for (Index y = 0, x = 0; y < lines;) {
        Index ys[VECTORS], xs[VECTORS], corners[VECTORS] = {}, count = 0;
        for (; count < VECTORS && y < lines; ++count) {
          ys[count] = y, xs[count] = x, corners[count] = y * Down::stride * Plan::pitch + x;
          if ((x += W) >= width) x = 0, ++y;
        }
        Vec sums[COLUMNS * VECTORS];
        planar_tile<Plan>(band, corners, packed + (group * TILES + tile) * PLANAR_DEPTH<Plan> * COLUMNS, sums);
        for (Index v = 0; v < count; ++v) {
          const auto hand_on = [&](int lanes) AK_LAMBDA {
            for (Index c = 0; c < least(COLUMNS, Plan::columns - tile * COLUMNS); ++c)
              finish(group, image, tile * COLUMNS + c, top + ys[v], left + xs[v], lanes, sums[c * VECTORS + v]);
          };
          if (Across::results % W == 0 || xs[v] + W <= width) hand_on(W);
          else hand_on(Across::results % W);
        }
      }
  });
}

}  // namespace ak
