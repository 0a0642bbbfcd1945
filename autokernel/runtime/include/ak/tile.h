// The register tile that every contraction is built on, and the packing that feeds it.
#pragma once
#include <type_traits>

#include "ak/transpose.h"

namespace ak {

// A matrix of `depth` x `columns` is packed as panels of VECTORS * W columns: [panel][depth][VECTORS * W].
// The last panel is padded with zeros. value(batch, k, first_column, lanes) gives the elements.
template <int VECTORS, class Value>
AK_INLINE void pack(const Step& step, float* packed, Index batches, Index depth, Index columns, Value value) {
  constexpr Index WIDTH = VECTORS * W;
  const Index panels = ceil_div(columns, WIDTH);
  for_each<even>(step, batches * panels, [&](Index unit) AK_LAMBDA {
    const Index batch = unit / panels, begin = unit % panels * WIDTH, end = least(begin + WIDTH, columns);
    float* row = packed + unit * depth * WIDTH;
    for (Index k = 0; k < depth; ++k, row += WIDTH) {
      if (end - begin < WIDTH)
        for (int v = 0; v < VECTORS; ++v) store(row + v * W, Vec{});
      for_vectors(begin, end, [&](Index column, int lanes) AK_LAMBDA {
        store(row + column - begin, first_lanes(lanes) ? value(batch, k, column, lanes) : Vec{});
      });
    }
  });
}

// The same from a matrix that runs along the depth: value(batch, column, first_k, lanes).
template <int VECTORS, class Value>
AK_INLINE void pack_transposed(const Step& step, float* packed, Index batches, Index depth, Index columns,
                               Value value) {
  constexpr Index WIDTH = VECTORS * W;
  const Index panels = ceil_div(columns, WIDTH);
  for_each<even>(step, batches * panels * VECTORS, [&](Index unit) AK_LAMBDA {
    const Index batch = unit / (panels * VECTORS), first = unit % (panels * VECTORS) * W;
    float* strip = packed + unit / VECTORS * depth * WIDTH + unit % VECTORS * W;
    for_vectors(0, depth, [&](Index k, int lanes) AK_LAMBDA {
      Vec block[W] = {};
      const int count = least(W, columns - first);
#pragma GCC unroll 1
      for (int i = 0; i < count; ++i) block[i] = value(batch, first + i, k, lanes);
      transpose([&](int i) AK_LAMBDA { return block[i]; },
                [&](int j, Vec v) AK_LAMBDA { if (j < lanes) store(strip + (k + j) * WIDTH, v); });
    });
  });
}

constexpr int TILE_UNROLL = 4;
typedef uint32_t Words __attribute__((vector_size(W * 4)));

// Spelled out on x86, where GCC otherwise reloads operands and spills a tile that fills the register file.
AK_INLINE Vec add_product(Vec total, Vec a, Vec b) {
#if defined(__FMA__) && !defined(AK_LANES)
  asm volatile("vfmadd231ps %2, %1, %0" : "+v"(total) : "v"(a), "v"(b));
  return total;
#else
  return total + a * b;
#endif
}

// sums[ROWS][VECTORS * W] (+)= rows x panel. left(r) points to `depth` consecutive floats of row r; the rows
// of `sums` are `sums_stride` floats apart. Meanwhile it fetches AHEAD bytes from `ahead` per step of depth.
// A NARROW panel is as narrow.h leaves it.
template <int ROWS, int VECTORS, int AHEAD = 0, bool NARROW = false, class Left>
__attribute__((noinline)) void tile(Left left, const float* panel, Index depth, float* sums, Index sums_stride,
                                    bool accumulate, const char* ahead = nullptr) {
  const float* column = left(0);
  Index offsets[ROWS];
  Vec totals[ROWS][VECTORS];
#pragma GCC unroll 16
  for (int r = 0; r < ROWS; ++r) {
    offsets[r] = left(r) - column;
#pragma GCC unroll 16
    for (int v = 0; v < VECTORS; ++v) totals[r][v] = Vec{};
  }
  const auto multiply = [&](int k) AK_LAMBDA {
    Vec right[VECTORS];
    if (NARROW && k % 2) asm("" : "+r"(panel));  // or GCC keeps the words in registers, and spills the tile
#pragma GCC unroll 16
    for (int v = 0; v < VECTORS; ++v) {
      right[v] = load(panel + ((k >> NARROW) * VECTORS + v) * W);
      if (NARROW) right[v] = (Vec)(k % 2 ? (Words)right[v] << 16 : (Words)right[v] & 0xffff0000);
    }
#pragma GCC unroll 16
    for (int r = 0; r < ROWS; ++r) {
      const Vec broadcast = splat(column[offsets[r] + k]);
#pragma GCC unroll 16
      for (int v = 0; v < VECTORS; ++v) totals[r][v] = add_product(totals[r][v], broadcast, right[v]);
    }
  };
#pragma GCC unroll 1
  for (Index rounds = depth / TILE_UNROLL; rounds > 0; --rounds) {
    asm("" : "+r"(column));  // or GCC rebuilds each row's address inside the loop
#pragma GCC unroll 64
    for (int line = 0; line < TILE_UNROLL * AHEAD; line += 64) __builtin_prefetch(ahead + line, 0, 2);
#pragma GCC unroll 16
    for (int k = 0; k < TILE_UNROLL; ++k) multiply(k);
    column += TILE_UNROLL, panel += (TILE_UNROLL >> NARROW) * VECTORS * W, ahead += TILE_UNROLL * AHEAD;
  }
#pragma GCC unroll 1
  for (Index k = 0; !NARROW && k < depth % TILE_UNROLL; ++k, ++column, panel += VECTORS * W) multiply(0);
#pragma GCC unroll 16
  for (int r = 0; r < ROWS; ++r)
#pragma GCC unroll 16
    for (int v = 0; v < VECTORS; ++v) {
      float* target = sums + r * sums_stride + v * W;
      store(target, accumulate ? totals[r][v] + load(target) : totals[r][v]);
    }
}

// A plan's size is a constant, or else a plain member, which is set when the step runs.
template <class Plan, class = void>
constexpr bool ROWS_VARY = false;
template <class Plan>
constexpr bool ROWS_VARY<Plan, std::void_t<decltype(&Plan::rows)>> = std::is_member_pointer_v<decltype(&Plan::rows)>;

// work(height as a constant), for a whole tile or the one that ends the plan's rows.
template <class Plan, int ROWS = Plan::tile_rows, class Work>
AK_INLINE void at_height(Index height, Work work) {
  if constexpr (ROWS_VARY<Plan>) {
    if (ROWS == 1 || height == ROWS) work(std::integral_constant<int, ROWS>());
    else if constexpr (ROWS > 1) at_height<Plan, ROWS - 1>(height, work);
  } else {
    constexpr int LAST_ROWS = Plan::rows % ROWS;
    if (LAST_ROWS == 0 || height == ROWS) work(std::integral_constant<int, ROWS>());
    else if constexpr (LAST_ROWS > 0) work(std::integral_constant<int, LAST_ROWS>());
  }
}

}  // namespace ak
