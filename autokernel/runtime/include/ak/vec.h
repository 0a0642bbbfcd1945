// Vectors of W floats, as wide as the processor's registers. The compiler maps them to AVX2, AVX-512 or NEON.
#pragma once
#include "ak/step.h"

namespace ak {

#if defined(AK_LANES)
constexpr int W = AK_LANES;
#elif defined(__AVX512F__)
constexpr int W = 16;
#elif defined(__AVX__)
constexpr int W = 8;
#else
constexpr int W = 4;
#endif

// A sanitizer does not see masked accesses.
#if defined(__AVX__) && !defined(AK_LANES) && !defined(__SANITIZE_ADDRESS__)
#define AK_MASKED
#endif

typedef float Vec __attribute__((vector_size(W * 4)));
typedef int32_t Mask __attribute__((vector_size(W * 4)));  // a true lane has all bits set
typedef uint8_t Bytes __attribute__((vector_size(W)));

constexpr float INF = __builtin_inff();
constexpr float NOT_A_NUMBER = __builtin_nanf("");

// Subtracting zero changes no value, not even -0, so this is a plain broadcast.
AK_INLINE Vec splat(float x) { return x - Vec{}; }
AK_INLINE Mask splat_mask(bool x) { return Mask{} - x; }

AK_INLINE Mask first_lanes(int lanes) {
  Mask position;
  for (int lane = 0; lane < W; ++lane) position[lane] = lane;
  return position < lanes;
}

AK_INLINE bool any_lane(Mask mask) {
#if defined(AK_MASKED) && defined(__AVX512F__)
  return __builtin_ia32_cmpd512_mask(mask, Mask{}, 4, -1);  // not equal
#elif defined(AK_MASKED)
  return __builtin_ia32_movmskps256(Vec(mask));
#else
  int32_t found = 0;
  for (int lane = 0; lane < W; ++lane) found |= mask[lane];
  return found;
#endif
}

// Loads and stores need no alignment and touch `lanes` elements only. The other lanes load as zero.
template <class V, class T>
AK_INLINE V load_lanes(const T* source, int lanes) {
  V v{};
  if (lanes == W) __builtin_memcpy(&v, source, sizeof v);
  else for (int lane = 0; lane < lanes; ++lane) v[lane] = source[lane];
  return v;
}

AK_INLINE Vec load(const float* source, int lanes = W) {
#if defined(AK_MASKED) && defined(__AVX512F__)
  if (lanes != W) return __builtin_ia32_loadups512_mask(source, Vec{}, lanes > 0 ? (1u << lanes) - 1 : 0);
#elif defined(AK_MASKED)
  if (lanes != W) return __builtin_ia32_maskloadps256((const Vec*)source, first_lanes(lanes));
#endif
  return load_lanes<Vec>(source, lanes);
}

AK_INLINE Mask load(const bool* source, int lanes = W) {
  return __builtin_convertvector(load_lanes<Bytes>(source, lanes), Mask) != 0;
}

// Lanes `stride` elements apart.
template <class T, class V>
AK_INLINE void scatter(T* target, Index stride, V v, int lanes) {
  for (int lane = 0; lane < lanes; ++lane) target[lane * stride] = v[lane];
}

AK_INLINE void store(float* target, Vec v, int lanes = W) {
  if (lanes == W) __builtin_memcpy(target, &v, sizeof v);
#if defined(AK_MASKED) && defined(__AVX512F__)
  else __builtin_ia32_storeups512_mask(target, v, lanes > 0 ? (1u << lanes) - 1 : 0);
#else
  else scatter(target, 1, v, lanes);
#endif
}

AK_INLINE void store(bool* target, Mask v, int lanes = W) { scatter(target, 1, v, lanes); }

// A vector from scalar code: lane i is value(first + i). For gathers and functions with no vector form.
template <class Value>
AK_INLINE auto per_lane(Index first, int lanes, Value value) {
  if constexpr (sizeof(value(first)) == sizeof(bool)) {
    Mask v{};
    for (int lane = 0; lane < lanes; ++lane) v[lane] = -int32_t{value(first + lane)};
    return v;
  } else {
    Vec v{};
    for (int lane = 0; lane < lanes; ++lane) v[lane] = value(first + lane);
    return v;
  }
}

// Covers [begin, end) with whole vectors and then a partial one: body(first, lanes).
template <int UNROLL = 1, class Body>
AK_INLINE void for_vectors(Index begin, Index end, Body body) {
  Index first = begin;
  if constexpr (UNROLL > 1) {
    for (; first + UNROLL * W <= end; first += UNROLL * W)
#pragma GCC unroll 8
      for (int copy = 0; copy < UNROLL; ++copy) body(first + copy * W, W);
  }
#pragma GCC unroll 1
  for (; first + W <= end; first += W) body(first, W);
  if (first < end) body(first, int(end - first));
}

}  // namespace ak
