// What the convolution kernels share: the geometry of a sliding window, and the division of the work.
//
// Their `Plan` has the types Down and Across, each an Axis, and the constants `channels` (that one result
// reads), `columns` (results per pixel and group) and `sharing`. Images are channels-last:
//   pixel(image, y, x)                              points to the channels of a pixel inside the image
//   finish(group, row, first_column, lanes, sum)    receives each vector of results; `row` counts their pixels
//   fetch(group, row, first_column)                 prefetches what that call of `finish` will touch
#pragma once
#include "ak/tile.h"

namespace ak {

template <Index SIZE, Index WINDOW, Index STRIDE, Index PADDING, Index DILATION>
struct Axis {
  static constexpr Index size = SIZE, window = WINDOW, stride = STRIDE, padding = PADDING, dilation = DILATION;
  static constexpr Index results = (SIZE + 2 * PADDING - DILATION * (WINDOW - 1) - 1) / STRIDE + 1;
  static AK_INLINE bool holds(Index position) { return uint64_t(position) < uint64_t(SIZE); }
};

// Stands for every pixel of the padding.
template <Index COUNT>
alignas(64) inline constexpr float ZEROS[COUNT] = {};

// Rows [top, bottom) of one panel. They lie in the block of rows that starts at `block`.
struct Patch {
  Index group, panel, block, top, bottom;
  bool ends_share;  // the next patch, if any, may go to another thread
};

// Goes through the blocks of Plan::block_rows, and through the panels for each: work(patch).
// Shares are counted in register tiles, so that they are equal for any number of threads.
template <class Plan, class Work>
AK_INLINE void for_patches(const Step& step, Index groups, Index rows, Work work) {
  constexpr Index ROWS = Plan::tile_rows, BLOCK_TILES = Plan::block_rows / ROWS;
  constexpr Index PANELS = ceil_div(Plan::columns, Plan::tile_vectors * W);
  const Index tiles = ceil_div(rows, ROWS), units = groups * tiles * PANELS;
  share<Plan::sharing>(step, units, ceil_div(units, 4 * step.threads), [&](Index unit, Index end) AK_LAMBDA {
    while (unit < end) {
      const Index in_group = unit % (tiles * PANELS), block = in_group / (BLOCK_TILES * PANELS) * BLOCK_TILES;
      const Index in_block = in_group - block * PANELS, height = least(BLOCK_TILES, tiles - block);
      const Index first = in_block % height, count = least(height - first, end - unit);
      const Index top = (block + first) * ROWS, bottom = least(top + count * ROWS, rows);
      work(Patch{unit / (tiles * PANELS), in_block / height, block * ROWS, top, bottom, unit + count == end});
      unit += count;
    }
  });
}

}  // namespace ak
