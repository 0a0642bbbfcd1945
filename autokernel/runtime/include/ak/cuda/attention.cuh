// Attention in one pass over the keys. A warp owns rows of queries, and their scores stay in its registers.
#pragma once
#include "ak/cuda/reduce.cuh"
#include "ak/cuda/tile.cuh"

namespace ak {

// sums += weights * values, where the weights lie in the layout of sums.
template <int M, int N, int KEYS, class Values>
AK_DEVICE void mix(float (&sums)[M][N][4], const float (&weights)[M][KEYS][4], Values values) {
  using T = typename Values::Element;
  if constexpr (sizeof(T) == 2) {
    AK_UNROLL for (int k = 0; k < KEYS; k += 2) {
      unsigned a[M][4];  // two accumulators side by side are one left operand
      AK_UNROLL for (int m = 0; m < M; ++m) {
        AK_UNROLL for (int i = 0; i < 4; ++i)
          a[m][i] = pair<T>(weights[m][k + i / 2][i % 2 * 2], weights[m][k + i / 2][i % 2 * 2 + 1]);
      }
      multiply_fragments(sums, a, values, 0, 8 * k);
    }
  } else if constexpr (is_tf32<T>) {
    AK_UNROLL for (int n = 0; n < KEYS; ++n) {  // a sum may take its keys in any order, so none changes threads
      unsigned a[M][4];
      AK_UNROLL for (int j = 0; j < 4 * M; ++j)
        a[j / 4][j % 4] = tf32(weights[j / 4][n][j % 2 * 2 + j % 4 / 2]).rounded();
      multiply_tf32(sums, a, values, 0, column_of(n, 0), column_of(n, 1));
    }
  } else {
    _Pragma("unroll 1") for (int owner = 0; owner < 4; ++owner) {  // four threads hold a row between them
      AK_UNROLL for (int j = 0; j < 2 * KEYS; ++j) {
        const int key = j / 2 * 8 + 2 * owner + j % 2;
        const auto weight = each<2 * M>(
            [&](int r) { return __shfl_sync(~0u, weights[r / 2][j / 2][r % 2 * 2 + j % 2], owner, 4); });
        AK_UNROLL for (int c = 0; c < 2 * N; ++c) {
          const float value = *values.at(column_of(c / 2, c), key);
          AK_UNROLL for (int r = 0; r < 2 * M; ++r) sums[r / 2][c / 2][r % 2 * 2 + c % 2] += weight[r] * value;
        }
      }
    }
  }
}

// One row's softmax so far: its largest score, and this thread's part of the sum of exp(score - top).
struct RunningSoftmax {
  float top = -INFINITY, total = 0.f;

  // Turns the row's scores, at [i] and [i + 1], into weights, and rescales its sums to match them.
  template <int KEYS, int N>
  AK_DEVICE void advance(float (&scores)[KEYS][4], float (&sums)[N][4], int i) {
    float highest = top;
    AK_UNROLL for (int n = 0; n < KEYS; ++n) highest = maximum(highest, maximum(scores[n][i], scores[n][i + 1]));
    highest = across_threads<Max, 4>(highest);
    const float base = highest == -INFINITY ? 0.f : highest, shrink = fast_exp(top - base);
    float added = 0.f;
    AK_UNROLL for (int j = 0; j < 2 * KEYS; ++j) {
      float& score = scores[j / 2][i + j % 2];
      added += score = fast_exp(score - base);
    }
    AK_UNROLL for (int j = 0; j < 2 * N; ++j) sums[j / 2][i + j % 2] *= shrink;
    top = highest;
    total = total * shrink + added;
  }
};

// query(batch, row, d), key(batch, key, d) and value(batch, column, key) are sources as Tile::fill takes them.
// score(batch, row, key, product) scales and masks. finish(batch, split, row, column, pack, top, total) gets
// Plan::lanes columns of the result, which is zero if every score is -inf. With several splits, that is the
// result over a part of the keys, and the row's `top` and `total` tell its weight.
// If there is a visible(batch, row), keys from there on are masked for that row, and may be skipped.
// The plan's rows and keys are constants, or members where they vary.
template <class Plan, class Finish, class Score, class Query, class Key, class Value, class... Visible>
AK_DEVICE void attention_by(const Plan plan, Finish finish, Score score, Query query, Key key, Value value,
                            Visible... visible) {
  using T = typename Plan::Element;
  using Index = typename Plan::Index;
  constexpr int depth = ceil_div(Plan::depth, 16) * 16, columns = ceil_div(Plan::columns, 16) * 16;
  constexpr int threads = 32 * Plan::warps, block_rows = Plan::block_rows, block_keys = Plan::block_keys;
  constexpr int M = block_rows / Plan::warps / 16, N = columns / 8, KEYS = block_keys / 8;
  using QueryTile = Tile<T, block_rows, depth, Plan::queries_along_depth>;
  using KeyTile = Tile<T, block_keys, depth, Plan::keys_along_depth>;
  using ValueTile = Tile<T, columns, block_keys, Plan::values_along_keys>;
  using Staged = Results<block_rows, columns>;
  constexpr int stage_size = KeyTile::size + ValueTile::size;
  static_assert(16 * M * Plan::warps == block_rows && block_keys % 16 == 0 && Plan::columns % Plan::lanes == 0);
  static_assert(Plan::shared_bytes >=
                greatest((QueryTile::size + 2 * stage_size) * sizeof(T), Staged::size * sizeof(float)));

  // The last rows come first: under a causal mask they take longest.
  const unsigned down = ceil_div(plan.rows, block_rows);
  const Index batch = blockIdx.x / down / Plan::splits, split = blockIdx.x / down % Plan::splits;
  const Index block_row = Index(down - 1 - blockIdx.x % down) * block_rows;
  const int warp_row = threadIdx.x / 32 * 16 * M;
  const Index first_row = block_row + warp_row;
  Index needed = Plan::causal ? least<Index>(plan.keys, block_row + block_rows) : plan.keys;
  if constexpr (sizeof...(Visible) > 0) {
    const Index row = least<Index>(block_row + threadIdx.x % block_rows, plan.rows - 1);
    needed = least(needed, Index(across_threads<Max, threads>(visible(batch, row)...)));
  }
  const Index all_steps = ceil_div(needed, block_keys), share = ceil_div(all_steps, Plan::splits);
  const Index first = split * share, end = least(first + share, all_steps);

  const QueryTile queries{shared_memory<T>()};
  const auto stage = [&](Index step) { return queries.data + QueryTile::size + (step & 1) * stage_size; };
  if (first < end)
    queries.template fill<threads, Index>(
        plan.rows, plan.depth, block_row, Index(0), [&](Index r, Index d) { return query(batch, r, d); });

  float sums[M][N][4] = {};
  RunningSoftmax softmax[2 * M];
  _Pragma("unroll 1") for (Index step = first - 1; step < end; ++step) {
    const Index first_key = step * block_keys;
    if (step >= first) {
      wait_for_copies<0>();
      __syncthreads();
    }
    if (step + 1 < end) {
      KeyTile{stage(step + 1)}.template fill<threads, Index>(
          plan.keys, plan.depth, first_key + block_keys, Index(0), [&](Index k, Index d) { return key(batch, k, d); });
      ValueTile{stage(step + 1) + KeyTile::size}.template fill<threads, Index>(
          plan.columns, plan.keys, Index(0), first_key + block_keys, [&](Index c, Index k) { return value(batch, c, k); });
      commit_copies();
    }
    if (step < first || first_row >= plan.rows || (Plan::causal && first_key >= first_row + 16 * M)) continue;

    float scores[M][KEYS][4] = {};
    multiply(scores, queries, warp_row, KeyTile{stage(step)}, 0);
    const auto for_scores = [&](auto f) {
      AK_UNROLL for (int j = 0; j < M * KEYS * 4; ++j) {
        const int m = j / 4 / KEYS, n = j / 4 % KEYS, i = j % 4;
        f(scores[m][n][i], first_row + row_of(m, i), first_key + column_of(n, i));
      }
    };
    for_scores([&](float& s, Index r, Index k) {
      s = score(batch, plan.rows % block_rows ? least<Index>(r, plan.rows - 1) : r,
                plan.keys % block_keys ? least<Index>(k, plan.keys - 1) : k, s);
    });
    if (first_key + block_keys > (Plan::causal ? least<Index>(plan.keys, first_row + 1) : plan.keys))
      for_scores([&](float& s, Index r, Index k) { s = k >= plan.keys || (Plan::causal && k > r) ? -INFINITY : s; });
    AK_UNROLL for (int r = 0; r < 2 * M; ++r) softmax[r].advance(scores[r / 2], sums[r / 2], r % 2 * 2);
    mix(sums, scores, ValueTile{stage(step) + KeyTile::size});
  }

  const Staged results{shared_memory<float>()};
  __syncthreads();
  AK_UNROLL for (int r = 0; r < 2 * M; ++r) {
    const float total = across_threads<Sum, 4>(softmax[r].total), scale = total == 0.f ? 0.f : 1.f / total;
    AK_UNROLL for (int j = 0; j < 2 * N; ++j) sums[r / 2][j / 2][r % 2 * 2 + j % 2] *= scale;
    if (threadIdx.x % 4 == 0)  // into the row's padding
      store(results.at(warp_row + row_of(r / 2, r % 2 * 2), columns), Pack<float, 2>{{softmax[r].top, total}});
  }
  results.put(sums, warp_row, 0);
  __syncthreads();
  for_results<threads, block_rows, columns, Plan::lanes, Plan::finish_down>([&](int r, int c) {
    if (block_row + r < plan.rows && c < Plan::columns)
      finish(batch, split, block_row + r, Index(c), results.template get<Plan::lanes>(r, c),
             *results.at(r, columns), *results.at(r, columns + 1));
  });
}

template <class Plan, class... Parts>
AK_DEVICE void attention(Parts... parts) { attention_by(Plan{}, parts...); }

}  // namespace ak
