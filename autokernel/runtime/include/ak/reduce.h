// Reductions. Long ones are summed in a tree, so their error grows with the logarithm of the length.
#pragma once
#include "ak/math.h"

namespace ak {

struct Sum {
  static constexpr float identity = 0.f;
  template <class T>
  static AK_INLINE T combine(T a, T b) { return a + b; }
};

struct Prod {
  static constexpr float identity = 1.f;
  template <class T>
  static AK_INLINE T combine(T a, T b) { return a * b; }
};

struct Max {
  static constexpr float identity = -INF;
  template <class T>
  static AK_INLINE T combine(T a, T b) { return maximum(a, b); }
};

struct Min {
  static constexpr float identity = INF;
  template <class T>
  static AK_INLINE T combine(T a, T b) { return minimum(a, b); }
};

template <class Op>
AK_INLINE float across_lanes(Vec v) {
#pragma GCC unroll 4
  for (int half = W / 2; half > 0; half /= 2) {
    Vec other;
#pragma GCC unroll 16
    for (int lane = 0; lane < W; ++lane) other[lane] = v[lane ^ half];
    v = Op::combine(v, other);
  }
  return v[0];
}

// Combines leaf(begin, end) over [0, count) pairwise, like a binary counter.
template <class Op, Index LEAF, class Leaf>
AK_INLINE auto in_a_tree(Index count, Leaf leaf) {
  if (count <= LEAF) return leaf(Index{0}, count);
  decltype(leaf(count, count)) pending[48];
  int depth = 0;
  for (Index begin = 0, done = 1; begin < count; begin += LEAF, ++done) {
    auto total = leaf(begin, least(begin + LEAF, count));
    for (Index carry = done; carry % 2 == 0; carry /= 2) total = Op::combine(pending[--depth], total);
    pending[depth++] = total;
  }
  auto total = pending[--depth];
  while (depth) total = Op::combine(pending[--depth], total);
  return total;
}

// Reduces along the lanes: value(first, lanes) gives the vectors of [0, count). The result is a float.
template <class Op, int CHAINS = 4, class Value>
AK_INLINE float reduce(Index count, Value value) {
  const Vec identity = splat(Op::identity);
  return across_lanes<Op>(in_a_tree<Op, 32 * CHAINS * W>(count, [&](Index first, Index end) AK_LAMBDA {
    Vec totals[CHAINS];
    for (Vec& total : totals) total = identity;
#pragma GCC unroll 1
    for (; first + CHAINS * W <= end; first += CHAINS * W)
#pragma GCC unroll 8
      for (int chain = 0; chain < CHAINS; ++chain)
        totals[chain] = Op::combine(totals[chain], value(first + chain * W, W));
    for_vectors(first, end, [&](Index at, int lanes) AK_LAMBDA {
      totals[0] = Op::combine(totals[0], first_lanes(lanes) ? value(at, lanes) : identity);
    });
    for (int chain = 1; chain < CHAINS; ++chain) totals[0] = Op::combine(totals[0], totals[chain]);
    return totals[0];
  }));
}

// Reduces value(0), ..., value(count - 1), which are floats or vectors, lane by lane. `count` is positive.
template <class Op, class Value>
AK_INLINE auto fold(Index count, Value value) {
  return in_a_tree<Op, 32>(count, [&](Index begin, Index end) AK_LAMBDA {
    auto total = Op::identity - decltype(value(begin)){};
    for (Index at = begin; at < end; ++at) total = Op::combine(total, value(at));
    return total;
  });
}

}  // namespace ak
