// Tiles in shared memory, and a warp's product of two: with FMA for float, else on tensor cores.
#pragma once
#include "ak/cuda/pack.cuh"

namespace ak {

template <class T> constexpr bool is_pointer = false;
template <class T> constexpr bool is_pointer<T*> = true;
template <class T> constexpr bool is_tf32 = false;
template <> constexpr bool is_tf32<tf32> = true;

// One side of a product: OUTER rows or columns by DEPTH, both multiples of 16. Neighbours in memory run
// along the depth or across it. Lines are padded by 16 bytes, so that eight of them cover all banks.
template <class T, int OUTER, int DEPTH, bool ALONG_DEPTH>
struct Tile {
  using Element = T;
  static constexpr int depth = DEPTH, run = 16 / sizeof(T);
  static constexpr int lines = ALONG_DEPTH ? OUTER : DEPTH, length = ALONG_DEPTH ? DEPTH : OUTER;
  static constexpr int pitch = length + run, size = lines * pitch;
  T* data;

  AK_DEVICE T* at(int outer, int k) const { return data + (ALONG_DEPTH ? outer * pitch + k : k * pitch + outer); }

  // Takes, by a block of THREADS, the part from (first_outer, first_k) of a matrix of `outers` by `depths`, with
  // zeros past its edges. source(outer, k) gives an element, or else the address of 16 aligned bytes of
  // them: those are copied asynchronously, and the matrix must end with a whole run of them.
  // The corner is a multiple of the tile's size.
  template <int THREADS, class Index, class Source>
  AK_DEVICE void fill(Index outers, Index depths, Index first_outer, Index first_k, Source source) const {
    constexpr bool whole_runs = is_pointer<decltype(source(first_outer, first_k))>;
    constexpr int width = whole_runs ? run : 1, per_line = length / width, count = lines * per_line;
    constexpr int steps = ceil_div(count, THREADS), unroll = whole_runs ? steps : 4;
    _Pragma("unroll unroll") for (int step = 0; step < steps; ++step) {
      const unsigned i = step * THREADS + threadIdx.x;
      if (count % THREADS && i >= count) break;
      // Spelled so that the compiler sees constant distances between a thread's copies.
      constexpr bool regular = THREADS % per_line == 0;
      const int line = regular ? step * (THREADS / per_line) + threadIdx.x / per_line : i / per_line;
      const int place = (regular ? threadIdx.x : i) % per_line * width;
      const int outer = ALONG_DEPTH ? line : place, k = ALONG_DEPTH ? place : line;
      const bool outer_in = outers % OUTER == 0 || first_outer + outer < outers;
      const bool k_in = depths % DEPTH == 0 || first_k + k < depths;
      const auto from = source(outer_in ? first_outer + outer : 0, k_in ? first_k + k : 0);
      if constexpr (whole_runs) copy_async(at(outer, k), from, outer_in && k_in);
      else *at(outer, k) = outer_in && k_in ? T(from) : T(0.f);
    }
  }

  template <int THREADS, auto OUTERS, auto DEPTHS, class Index, class Source>
  AK_DEVICE void fill(Index first_outer, Index first_k, Source source) const {
    static_assert(!is_pointer<decltype(source(first_outer, first_k))> || (ALONG_DEPTH ? DEPTHS : OUTERS) % run == 0,
                  "the matrix must end with a whole run");
    fill<THREADS, Index>(OUTERS, DEPTHS, first_outer, first_k, source);
  }

  // 16 by 16 as mma's left operand, or as two right operands of 8 columns each.
  template <bool LEFT>
  AK_DEVICE void fragment(unsigned (&to)[4], int outer, int k) const {
    const int line = threadIdx.x % 8, low = threadIdx.x & 8, high = (threadIdx.x & 16) / 2;
    outer += LEFT ? low : high;
    k += LEFT ? high : low;
    load_matrices<!ALONG_DEPTH>(to, ALONG_DEPTH ? at(outer + line, k) : at(outer, k + line));
  }

  AK_DEVICE Pack<T, 4> four_deep(int outer, int k) const {
    if constexpr (ALONG_DEPTH) return load<4>(at(outer, k));
    else return each<4>([&](int i) { return *at(outer, k + i); });
  }
};

// A warp's sums are float[M][N][4] for 16 M rows and 8 N columns, in the layout of mma's accumulators.
// These give the place of a thread's sums[m][n][i].
AK_DEVICE int row_of(int m, int i) { return 16 * m + i / 2 * 8 + threadIdx.x % 32 / 4; }
AK_DEVICE int column_of(int n, int i) { return 8 * n + threadIdx.x % 4 * 2 + i % 2; }

// sums += a * right[column ..., k ... k + 16], for fragments `a` of 16 bits.
template <int M, int N, class Right>
AK_DEVICE void multiply_fragments(float (&sums)[M][N][4], const unsigned (&a)[M][4], Right right, int column, int k) {
  using T = typename Right::Element;
  AK_UNROLL for (int n = 0; n < N; n += 2) {
    unsigned b[4];
    right.template fragment<false>(b, column + 8 * n, k);
    AK_UNROLL for (int m = 0; m < M; ++m) {
      mma<T>(sums[m][n], a[m], b[0], b[1]);
      mma<T>(sums[m][n + 1], a[m], b[2], b[3]);
    }
  }
}

// sums += a * right[column ...] for fragments of tf32. This thread's part of each lies at the depths k0 and k1.
template <int M, int N, class Right>
AK_DEVICE void multiply_tf32(float (&sums)[M][N][4], const unsigned (&a)[M][4], Right right, int column, int k0, int k1) {
  AK_UNROLL for (int n = 0; n < N; ++n) {
    const int own = column + 8 * n + threadIdx.x % 32 / 4;
    const unsigned b0 = right.at(own, k0)->rounded(), b1 = right.at(own, k1)->rounded();
    AK_UNROLL for (int m = 0; m < M; ++m) mma<tf32>(sums[m][n], a[m], b0, b1);
  }
}

// sums += left[row ...] * right[column ...] over the tiles' whole depth, by one warp. N is even.
template <int M, int N, class Left, class Right>
AK_DEVICE void multiply(float (&sums)[M][N][4], Left left, int row, Right right, int column) {
  if constexpr (sizeof(typename Left::Element) == 2) {
    AK_UNROLL for (int k = 0; k < Left::depth; k += 16) {
      unsigned a[M][4];
      AK_UNROLL for (int m = 0; m < M; ++m) left.template fragment<true>(a[m], row + 16 * m, k);
      multiply_fragments(sums, a, right, column, k);
    }
  } else if constexpr (is_tf32<typename Left::Element>) {
    AK_UNROLL for (int first = 0; first < Left::depth; first += 8) {
      const int k = first + threadIdx.x % 4;
      unsigned a[M][4];
      AK_UNROLL for (int j = 0; j < 4 * M; ++j)
        a[j / 4][j % 4] = left.at(row + row_of(j / 4, j % 2 * 2), k + j % 4 / 2 * 4)->rounded();
      multiply_tf32(sums, a, right, column, k, k + 4);
    }
  } else {
    _Pragma("unroll 2") for (int k = 0; k < Left::depth; k += 4) {
      const auto a = each<2 * M>([&](int r) { return left.four_deep(row + row_of(r / 2, r % 2 * 2), k); });
      AK_UNROLL for (int c = 0; c < 2 * N; ++c) {
        const auto b = right.four_deep(column + column_of(c / 2, c), k);
        AK_UNROLL for (int i = 0; i < 4; ++i) {
          AK_UNROLL for (int r = 0; r < 2 * M; ++r) sums[r / 2][c / 2][r % 2 * 2 + c % 2] += a[r][i] * b[i];
        }
      }
    }
  }
}

// A block's fp32 results, passed through shared memory so that the epilogue stores whole lines.
template <int ROWS, int COLUMNS>
struct Results {
  static constexpr int pitch = COLUMNS + 8, size = ROWS * pitch;
  float* data;

  AK_DEVICE float* at(int row, int column) const { return data + row * pitch + column; }

  template <int M, int N>
  AK_DEVICE void put(const float (&sums)[M][N][4], int row, int column) const {
    AK_UNROLL for (int m = 0; m < M; ++m) {
      AK_UNROLL for (int n = 0; n < N; ++n) {
        AK_UNROLL for (int i = 0; i < 4; i += 2)
          store(at(row + row_of(m, i), column + column_of(n, i)), Pack<float, 2>{{sums[m][n][i], sums[m][n][i + 1]}});
      }
    }
  }

  template <int LANES>
  AK_DEVICE Pack<float, LANES> get(int row, int column) const { return load<LANES>(at(row, column)); }
};

// Calls f(row, column) for each run of LANES columns. Neighbouring threads go along a row, or DOWN a column.
template <int THREADS, int ROWS, int COLUMNS, int LANES, bool DOWN, class F>
AK_DEVICE void for_results(F f) {
  constexpr unsigned runs = COLUMNS / LANES;
  _Pragma("unroll 2") for (unsigned i = threadIdx.x; i < ROWS * runs; i += THREADS)
    f(int(DOWN ? i % ROWS : i / runs), int(DOWN ? i / ROWS : i % runs) * LANES);
}

}  // namespace ak
