// Between channels-first images and the channels-last ones that the convolution kernels work on.
#pragma once
#include "ak/transpose.h"
#include "ak/window.h"

namespace ak {

// Writes a channels-last copy with its padding. read(image, channel, y, first_x, lanes) gives pixels of one plane.
template <class Down, class Across, Index CHANNELS, class Read>
AK_INLINE void stage_image(const Step& step, Index images, Read read, float* staged) {
  constexpr Index PIECE = 128, PIECES = ceil_div(Across::size, PIECE);
  constexpr Index HEIGHT = Down::padded_size, MARGIN = Across::padding * CHANNELS;
  for_each<even>(step, images * HEIGHT * PIECES, [&](Index unit) {
    const Index image = unit / PIECES / HEIGHT, y = unit / PIECES % HEIGHT - Down::padding;
    const Index begin = unit % PIECES * PIECE, end = least(begin + PIECE, Across::size);
    float* const line = staged + unit / PIECES * Across::padded_size * CHANNELS + MARGIN;
    const auto clear = [](float* first, Index count) { __builtin_memset(first, 0, count * sizeof(float)); };
    if (begin == 0) clear(line - MARGIN, MARGIN);
    if (end == Across::size) clear(line + end * CHANNELS, Across::trailing * CHANNELS);
    if (!Down::holds(y)) return clear(line + begin * CHANNELS, (end - begin) * CHANNELS);
    constexpr Index WHOLE = CHANNELS / W * W;
    for (Index channel = 0; channel < WHOLE; channel += W)
      for_vectors(begin, end, [&](Index x, int lanes) AK_LAMBDA {
        Vec block[W];
#pragma GCC unroll 1
        for (int i = 0; i < W; ++i) block[i] = read(image, channel + i, y, x, lanes);
        transpose([&](int i) AK_LAMBDA { return block[i]; },
                  [&](int j, Vec pixel) AK_LAMBDA { if (j < lanes) store(line + (x + j) * CHANNELS + channel, pixel); });
      });
    for (Index channel = WHOLE; channel < CHANNELS; ++channel)
      for_vectors(begin, end, [&](Index x, int lanes) AK_LAMBDA {
        scatter(line + x * CHANNELS + channel, CHANNELS, read(image, channel, y, x, lanes), lanes);
      });
  });
}

// Results that wait for `finish_planes`, as [group][vector of columns][row][W]. `rows` counts all pixels.
template <Index COLUMNS>
AK_INLINE Index held_at(Index rows, Index group, Index row, Index column) {
  return ((group * ceil_div(COLUMNS, W) + column / W) * rows + row) * W;
}

// finish(group, image, column, first_pixel, lanes, sum) receives the held results with pixels along the lanes.
template <Index GROUPS, Index COLUMNS, Index PIXELS, class Finish>
AK_INLINE void finish_planes(const Step& step, Index images, const float* held, Finish finish) {
  constexpr Index PIECE = 512, PIECES = ceil_div(PIXELS, PIECE), VECTORS = ceil_div(COLUMNS, W);
  for_each<even>(step, images * GROUPS * VECTORS * PIECES, [&](Index unit) {
    const Index image = unit / (GROUPS * VECTORS * PIECES), group = unit / (VECTORS * PIECES) % GROUPS;
    const Index column = unit / PIECES % VECTORS * W, begin = unit % PIECES * PIECE, end = least(begin + PIECE, PIXELS);
    const float* const source = held + held_at<COLUMNS>(images * PIXELS, group, image * PIXELS, column);
    Vec planes[W][PIECE / W + 1];  // one more, to spread them over the cache sets
    for (Index first = begin; first < end; first += W)
      transpose([&](int i) AK_LAMBDA { return load(source + least(first + i, end - 1) * W); },
                [&](int j, Vec pixels) AK_LAMBDA { planes[j][(first - begin) / W] = pixels; });
    for (Index j = 0; j < least(W, COLUMNS - column); ++j)
      for_vectors(begin, end, [&](Index first, int lanes) AK_LAMBDA {
        finish(group, image, column + j, first, lanes, planes[j][(first - begin) / W]);
      });
  });
}

}  // namespace ak
