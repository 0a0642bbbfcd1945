// Winograd's convolution: a tile of results from fewer multiplications, on transformed windows and weights.
//
// Beside the constants of window.h and of the blocking in convolution.h, `Plan` has the types DownTransform and
// AcrossTransform. Each turns `span` inputs into `points` factors, and as many products into `results`, by the
// matrices inputs[points][span], weights[points][window] and outputs[results][points]. A row of the product is a tile.
#pragma once
#include "ak/window.h"

namespace ak {

// write(i, matrix[i] . the vectors read(j)). The matrix is a constant, so its zeros and ones cost nothing.
template <int ROWS, int COLUMNS, class Read, class Write>
AK_INLINE void apply_matrix(const float (&matrix)[ROWS][COLUMNS], Read read, Write write) {
  Vec terms[COLUMNS];
#pragma GCC unroll 32
  for (int j = 0; j < COLUMNS; ++j) terms[j] = read(j);
#pragma GCC unroll 32
  for (int i = 0; i < ROWS; ++i) {
    Vec total = -Vec{};  // adding to -0 is no operation
#pragma GCC unroll 32
    for (int j = COLUMNS - 1; j >= 0; --j)
      if (matrix[i][j] != 0) total += matrix[i][j] * terms[j];
    write(i, total);
  }
}

// Packs the weights as [panel][point][channel][tile_vectors * W]. value(0, k, first_column, lanes) gives them,
// where k counts taps and then channels.
template <class Plan, class Value>
AK_INLINE void pack_winograd(const Step& step, float* packed, Value value) {
  using Down = typename Plan::DownTransform;
  using Across = typename Plan::AcrossTransform;
  typedef double Wide __attribute__((vector_size(W * 8)));
  constexpr Index VECTORS = Plan::tile_vectors, WIDTH = VECTORS * W, PLANE = Plan::channels * WIDTH;
  constexpr Index HIGH = Plan::Down::window, BROAD = Plan::Across::window;
  for_each<even>(step, ceil_div(Plan::columns, WIDTH) * Plan::channels * VECTORS, [&](Index unit) {
    const Index panel = unit / (Plan::channels * VECTORS), channel = unit / VECTORS % Plan::channels;
    const Index column = panel * WIDTH + unit % VECTORS * W, lanes = least(W, Plan::columns - column);
    Wide rows[HIGH][Across::points] = {};
    for (Index tap = 0; lanes > 0 && tap < HIGH * BROAD; ++tap) {
      const Vec weight = first_lanes(lanes) ? value(0, tap * Plan::channels + channel, column, lanes) : Vec{};
      for (int j = 0; j < Across::points; ++j)
        rows[tap / BROAD][j] += Across::weights[j][tap % BROAD] * __builtin_convertvector(weight, Wide);
    }
    float* target = packed + panel * Down::points * Across::points * PLANE + channel * WIDTH + column % WIDTH;
#pragma GCC unroll 1
    for (int point = 0; point < Down::points * Across::points; ++point, target += PLANE) {
      Wide total{};
      for (int y = 0; y < HIGH; ++y) total += Down::weights[point / Across::points][y] * rows[y][point % Across::points];
      store(target, __builtin_convertvector(total, Vec));
    }
  });
}

template <class Plan>
struct Winograd {
  using Down = typename Plan::Down;
  using Across = typename Plan::Across;
  using DownTransform = typename Plan::DownTransform;
  using AcrossTransform = typename Plan::AcrossTransform;
  static constexpr int ROWS = Plan::tile_rows, VECTORS = Plan::tile_vectors;
  static constexpr int POINTS = DownTransform::points * AcrossTransform::points;
  static constexpr Index TILES_DOWN = ceil_div(Down::results, DownTransform::results);
  static constexpr Index TILES_ACROSS = ceil_div(Across::results, AcrossTransform::results);
  static constexpr Index WIDTH = VECTORS * W, PITCH = ceil_div(Plan::channels, LINE) * LINE;
  // One line more for each point, so that the points fall into different cache sets.
  static constexpr Index FACTORS = Plan::block_rows * PITCH + LINE, SUMS = Plan::block_rows * WIDTH + LINE;

  struct Corner {
    Index image, y, x;  // of the tile's first result
    explicit Corner(uint64_t tile)
        : image(tile / (TILES_DOWN * TILES_ACROSS)),
          y(tile / TILES_ACROSS % TILES_DOWN * DownTransform::results),
          x(tile % TILES_ACROSS * AcrossTransform::results) {}
  };

  template <class Pixel>
  static void spread(Corner corner, Pixel pixel, float* factors) {
    constexpr Index STEP = AcrossTransform::results * Across::stride;  // pixels to the next tile
    const float* sources[DownTransform::span][AcrossTransform::span];
    for (int i = 0; i < DownTransform::span; ++i)
      for (int j = 0; j < AcrossTransform::span; ++j) {
        const Index y = corner.y * Down::stride - Down::padding + i, x = corner.x * Across::stride - Across::padding + j;
        sources[i][j] = Down::holds(y) && Across::holds(x) ? pixel(corner.image, y, x) : ZEROS<Plan::channels>;
      }
    for_vectors(0, Plan::channels, [&](Index channel, int lanes) AK_LAMBDA {
      Vec half[AcrossTransform::points][DownTransform::span];
#pragma GCC unroll 1
      for (int i = 0; i < DownTransform::span; ++i)
        apply_matrix(
            AcrossTransform::inputs,
            [&](int j) AK_LAMBDA {
              if (Plan::prefetch && j >= AcrossTransform::span - STEP) fetch(sources[i][j] + channel + STEP * Plan::channels);
              return load(sources[i][j] + channel, lanes);
            },
            [&](int j, Vec value) AK_LAMBDA { half[j][i] = value; });
#pragma GCC unroll 1
      for (int j = 0; j < AcrossTransform::points; ++j)
        apply_matrix(
            DownTransform::inputs, [&](int i) AK_LAMBDA { return half[j][i]; },
            [&](int i, Vec value) AK_LAMBDA { store(factors + (i * AcrossTransform::points + j) * FACTORS + channel, value); });
    });
  }

  // visit(row, i, j) for each result of a tile that lies in the image.
  template <class Visit>
  static AK_INLINE void for_results(Corner corner, Visit visit) {
    for (Index i = 0; i < least(DownTransform::results, Down::results - corner.y); ++i)
      for (Index j = 0; j < least(AcrossTransform::results, Across::results - corner.x); ++j)
        visit((corner.image * Down::results + corner.y + i) * Across::results + corner.x + j, i, j);
  }

  template <class Finish>
  static AK_INLINE void collect(Corner corner, const float* sums, Index column, int lanes, Finish finish) {
    Vec half[DownTransform::results][AcrossTransform::points], results[DownTransform::results][AcrossTransform::results];
#pragma GCC unroll 32
    for (int j = 0; j < AcrossTransform::points; ++j)
      apply_matrix(
          DownTransform::outputs, [&](int i) AK_LAMBDA { return load(sums + (i * AcrossTransform::points + j) * SUMS); },
          [&](int i, Vec value) AK_LAMBDA { half[i][j] = value; });
#pragma GCC unroll 32
    for (int i = 0; i < DownTransform::results; ++i)
      apply_matrix(
          AcrossTransform::outputs, [&](int j) AK_LAMBDA { return half[i][j]; },
          [&](int j, Vec value) AK_LAMBDA { results[i][j] = value; });
    for_results(corner, [&](Index row, Index i, Index j) AK_LAMBDA { finish(0, row, column, lanes, results[i][j]); });
  }
};

// A thread takes a block of tiles through all three phases, so no barrier divides them and they stay in its cache.
// `packed` comes from pack_winograd. `scratch` is per thread, and holds POINTS * (FACTORS + SUMS) floats.
template <class Plan, class Pixel, class Finish, class Touches>
AK_INLINE void winograd(const Step& step, Index images, Pixel pixel, const float* packed, float* scratch, Finish finish,
                        Touches touches) {
  using Self = Winograd<Plan>;
  using Corner = typename Self::Corner;
  constexpr Index ROWS = Self::ROWS, WIDTH = Self::WIDTH, CHANNELS = Plan::channels;
  constexpr Index PASS_DEPTH = ceil_div(CHANNELS, ceil_div(CHANNELS, Plan::block_depth));
  float *const factors = scratch, *const sums = scratch + Self::POINTS * Self::FACTORS;
  Index ready_top = 0, ready_bottom = 0;  // the tiles whose factors are there

  for_patches<Plan>(step, 1, images * Self::TILES_DOWN * Self::TILES_ACROSS, [&](const Patch& patch) {
    for (Index tile = patch.top; tile < patch.bottom; ++tile)
      if (tile < ready_top || tile >= ready_bottom)
        Self::spread(Corner(tile), pixel, factors + (tile - patch.block) * Self::PITCH);
    ready_top = patch.top, ready_bottom = patch.bottom;

    const float* weights = packed + patch.panel * Self::POINTS * CHANNELS * WIDTH;
    for (Index point = 0; point < Self::POINTS; ++point)
      for (Index k = 0; k < CHANNELS; k += PASS_DEPTH) {
        const Index depth = least(PASS_DEPTH, CHANNELS - k);
        const char* ahead = (const char*)(weights + depth * WIDTH);
        for (Index top = patch.top; top < patch.bottom; top += ROWS, ahead += depth * FETCHED<Plan>) {
          const Index row = top - patch.block, rows = least(ROWS, patch.bottom - top);
          const float* runs[ROWS];
          for (Index r = 0; r < ROWS; ++r)
            runs[r] = factors + point * Self::FACTORS + (row + least(r, rows - 1)) * Self::PITCH + k;
          tile_for<Plan>(rows)(runs, 1, depth, weights, sums + point * Self::SUMS + row * WIDTH, k > 0, ahead, {});
        }
        weights += depth * WIDTH;
      }

    const Index begin = patch.panel * WIDTH, end = least(begin + WIDTH, Plan::columns);
    for (Index tile = patch.top; tile < patch.bottom; ++tile)
      for_columns<Plan::columns>(begin, end, [&](Index column, int lanes) AK_LAMBDA {
        if (Plan::prefetch && tile + 1 < patch.bottom && column % LINE == 0)
          Self::for_results(Corner(tile + 1), [&](Index row, Index, Index) AK_LAMBDA { touches(0, row, column, fetch); });
        const float* const sum = sums + (tile - patch.block) * WIDTH + column - begin;
        Self::collect(Corner(tile), sum, column, lanes, finish);
      });
  });
}

}  // namespace ak
