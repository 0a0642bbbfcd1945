// A thread's neighbouring elements, moved in words of up to 128 bits.
#pragma once
#include "ak/cuda/ptx.cuh"

namespace ak {

template <class T>
AK_DEVICE constexpr T least(T a, T b) { return b < a ? b : a; }
template <class T>
AK_DEVICE constexpr T greatest(T a, T b) { return a < b ? b : a; }
template <class T>
AK_DEVICE constexpr T ceil_div(T count, long long size) { return T((count + size - 1) / size); }

AK_DEVICE float minimum(float a, float b) { return -maximum(-a, -b); }

// Its error grows with -x, so it suits the terms of a softmax, of which those hardly count.
AK_DEVICE float fast_exp(float x) { return fast_exp2(x * 1.44269504f); }

// An index that comes from data. Out of range it ends the launch with an error, as in PyTorch's kernels.
template <class Index>
AK_DEVICE Index checked(long long index, Index size, bool inside = true) {
  const bool valid = index >= 0 && index < size;
  if (inside && !valid) __trap();
  return valid ? Index(index) : 0;
}

template <class T, int N>
struct Pack {
  static constexpr int size = N;
  T lanes[N];
  AK_DEVICE T& operator[](int lane) { return lanes[lane]; }
  AK_DEVICE const T& operator[](int lane) const { return lanes[lane]; }
};

template <int BYTES> struct WordOf { using type = uint4; };
template <> struct WordOf<8> { using type = uint2; };
template <> struct WordOf<4> { using type = unsigned; };
template <> struct WordOf<2> { using type = unsigned short; };
template <> struct WordOf<1> { using type = unsigned char; };

// The pack of f(0) ... f(N - 1).
template <int N, class F>
AK_DEVICE auto each(F f) {
  Pack<decltype(f(0)), N> pack;
  AK_UNROLL for (int lane = 0; lane < N; ++lane) pack[lane] = f(lane);
  return pack;
}

// N is a power of two, and `from` is aligned to the pack's size or to 16 bytes. Zeros unless `inside`.
template <int N, class T>
AK_DEVICE Pack<T, N> load(const T* from, bool inside = true) {
  using Word = typename WordOf<sizeof(T) * N>::type;
  constexpr int count = sizeof(T) * N / sizeof(Word);
  Word words[count] = {};
  if (inside) {
    AK_UNROLL for (int i = 0; i < count; ++i) words[i] = read_word<Word>(from + i * (N / count));
  }
  Pack<T, N> pack;
  memcpy(&pack, words, sizeof(pack));
  return pack;
}

// Converts to the type of `to`, which is aligned as for `load`.
template <class T, class From, int N>
AK_DEVICE void store(T* to, const Pack<From, N>& values) {
  using Word = typename WordOf<sizeof(T) * N>::type;
  constexpr int count = sizeof(T) * N / sizeof(Word);
  const auto converted = each<N>([&](int lane) { return T(values[lane]); });
  Word words[count];
  memcpy(words, &converted, sizeof(words));
  AK_UNROLL for (int i = 0; i < count; ++i) write_word(to + i * (N / count), words[i]);
}

template <class T, class Index, class From, int N>
AK_DEVICE void scatter(T* to, const Pack<Index, N>& offsets, const Pack<From, N>& values) {
  AK_UNROLL for (int lane = 0; lane < N; ++lane) store(to + offsets[lane], Pack<From, 1>{{values[lane]}});
}

}  // namespace ak
