// What the convolution kernels share: the geometry of a sliding window, and the division of the work.
//
// Their `Plan` has the types Down and Across, each an Axis, and the constants `channels` (that one result
// reads), `columns` (results per pixel and group) and `sharing`. Images are channels-last:
//   pixel(image, y, x)                              points to the channels of a pixel inside the image
//   finish(group, row, first_column, lanes, sum)    receives each vector of results; `row` counts their pixels
//   touches(group, row, first_column, visit)        calls visit(address) for the memory that `finish` will stream
#pragma once
#include "ak/tile.h"

namespace ak {

// PADDING zeros come before the pixels, and TRAILING after them.
template <Index SIZE, Index WINDOW, Index STRIDE, Index PADDING, Index DILATION, Index TRAILING = PADDING>
struct Axis {
  static constexpr Index size = SIZE, window = WINDOW, stride = STRIDE, padding = PADDING, dilation = DILATION;
  static constexpr Index trailing = TRAILING, padded_size = PADDING + SIZE + TRAILING;
  static constexpr Index results = (padded_size - DILATION * (WINDOW - 1) - 1) / STRIDE + 1;
  static AK_INLINE bool holds(Index position) { return uint64_t(position) < uint64_t(SIZE); }
  static AK_INLINE bool is_padding(Index padded_position) { return padded_size > SIZE && !holds(padded_position - PADDING); }
};

constexpr Index LINE = 16;  // floats in a cache line

AK_INLINE void fetch(const void* address) { __builtin_prefetch(address, 0, 2); }

// As for_vectors, but the lanes of the last vector of all COLUMNS are a constant.
template <Index COLUMNS, class Body>
AK_INLINE void for_columns(Index begin, Index end, Body body) {
#pragma GCC unroll 1
  for (; begin + W <= end; begin += W) body(begin, W);
  if constexpr (COLUMNS % W > 0)
    if (begin < end) body(begin, int(COLUMNS % W));
}

// Addresses that a tile fetches while it computes, BATCH at a time. All at once, they would stall it.
struct Wanted {
  static constexpr int BATCH = 4;
  const void* const* next = nullptr;
  const void* const* end = nullptr;
};

// Stands for every pixel of the padding.
template <Index COUNT>
alignas(64) inline constexpr float ZEROS[COUNT] = {};

// sums[ROWS][VECTORS * W] (+)= rows x panel, where row r is the runs of `depth` floats at runs[s * PITCH + r].
// Meanwhile it fetches AHEAD bytes from `ahead` per step of depth.
template <int ROWS, int VECTORS, int PITCH, int AHEAD>
__attribute__((noinline)) void window_tile(const float* const* runs, Index segments, Index depth, const float* panel,
                                           float* sums, bool accumulate, const char* ahead, Wanted wanted) {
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
      for (int line = 0; line < steps * AHEAD; line += 64) fetch(ahead + line);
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
    for (Index rounds = depth / TILE_UNROLL; rounds > 0; --rounds) {
      if (wanted.next < wanted.end) {
        for (int i = 0; i < Wanted::BATCH; ++i) fetch(wanted.next[i]);
        wanted.next += Wanted::BATCH;
      }
      multiply(TILE_UNROLL);
    }
#pragma GCC unroll 1
    for (Index k = depth % TILE_UNROLL; k > 0; --k) multiply(1);
  }
#pragma GCC unroll 32
  for (int i = 0; i < ROWS * VECTORS; ++i) {
    const Vec total = totals[i / VECTORS][i % VECTORS];
    store(sums + i * W, accumulate ? total + load(sums + i * W) : total);
  }
}

// The tiles of a block share the work of fetching the weights of the next pass.
template <class Plan>
constexpr int FETCHED = Plan::prefetch ? ceil_div(Plan::tile_vectors * W * 4, Plan::block_rows / Plan::tile_rows) : 0;

// The tile for `rows` rows, which may compute more.
template <class Plan>
AK_INLINE auto tile_for(Index rows) {
  constexpr int ROWS = Plan::tile_rows, VECTORS = Plan::tile_vectors;
  return rows <= Plan::last_rows ? window_tile<Plan::last_rows, VECTORS, ROWS, FETCHED<Plan>>
                                 : window_tile<ROWS, VECTORS, ROWS, FETCHED<Plan>>;
}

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
