// A depthwise convolution: channels run along the lanes, and a strip of results stays in registers.
#pragma once
#include "ak/window.h"

namespace ak {

// `Plan` is as in window.h, and has `prefetch` and `tile_rows`, the length of a strip. `packed` comes from pack<1>.
template <class Plan, class Pixel, class Finish, class Touches>
AK_INLINE void depthwise(const Step& step, Index images, Pixel pixel, const float* packed, Finish finish,
                         Touches touches) {
  using Down = typename Plan::Down;
  using Across = typename Plan::Across;
  constexpr Index STRIP = Plan::tile_rows, STRIPS = ceil_div(Across::results, STRIP), STEP = STRIP * Across::stride;
  // Without dilation, neighbouring windows share their pixels, and each is loaded once.
  constexpr bool OVERLAPS = Across::dilation == 1;
  constexpr Index SLOTS = OVERLAPS ? (STRIP - 1) * Across::stride + Across::window : STRIP * Across::window;

  for_each<Plan::sharing>(step, images * Down::results * STRIPS, [&](uint64_t unit) {
    const Index line = unit / STRIPS, first = unit % STRIPS * STRIP, row = line * Across::results + first;
    const float* sources[Down::window][SLOTS];
    for (Index i = 0; i < Down::window; ++i)
      for (Index slot = 0; slot < SLOTS; ++slot) {
        const Index y = line % Down::results * Down::stride + i * Down::dilation - Down::padding;
        const Index offset = OVERLAPS ? slot : slot % STRIP * Across::stride + slot / STRIP * Across::dilation;
        const Index x = first * Across::stride + offset - Across::padding;
        sources[i][slot] = Down::holds(y) && Across::holds(x) ? pixel(line / Down::results, y, x) : ZEROS<Plan::columns>;
      }
    for_vectors(0, Plan::columns, [&](Index channel, int lanes) AK_LAMBDA {
      const float* weights = packed + channel * Down::window * Across::window;
      if (Plan::prefetch && channel % LINE == 0) {  // for the next strip: the lines that no strip above has read
        for (Index i = Down::window - least(Down::stride, Down::window); i < Down::window; ++i)
          for (Index x = 0; x < STEP; ++x) fetch(sources[i][SLOTS / 2] + (SLOTS - SLOTS / 2 + x) * Plan::columns + channel);
        for (Index r = 0; r < STRIP; ++r) touches(0, row + STRIP + r, channel, fetch);
      }
      Vec totals[STRIP];
#pragma GCC unroll 16
      for (int r = 0; r < STRIP; ++r) totals[r] = Vec{};
#pragma GCC unroll 1
      for (Index i = 0; i < Down::window; ++i)
#pragma GCC unroll 8
        for (Index j = 0; j < Across::window; ++j, weights += W) {
          const Vec weight = load(weights);
#pragma GCC unroll 16
          for (int r = 0; r < STRIP; ++r)
            totals[r] += weight * load(sources[i][OVERLAPS ? r * Across::stride + j : j * STRIP + r] + channel, lanes);
        }
#pragma GCC unroll 16
      for (int r = 0; r < STRIP; ++r)
        if (Across::results % STRIP == 0 || first + r < Across::results)
          finish(0, row + r, channel, lanes, totals[r]);
    });
  });
}

}  // namespace ak
