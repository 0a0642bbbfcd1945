// Elementary functions of vectors and floats, good to a few ulp. NaN and infinities behave as in PyTorch.
// The polynomials are weighted minimax fits on the stated ranges.
#pragma once
#include "ak/vec.h"

namespace ak {

// c0 + c1 x + c2 x^2 + ...
template <class... Rest>
AK_INLINE Vec polynomial(Vec x, float c0, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) return splat(c0);
  else return polynomial(x, rest...) * x + c0;
}

// Keeps a product from being fused into an FMA. A product that is computed twice, as for a softmax's maximum and
// for its terms, must be rounded alike both times.
template <class T>
AK_INLINE T rounded(T product) {
#if defined(__x86_64__) && !defined(AK_LANES)
  asm("" : "+v"(product));
#elif defined(__aarch64__) && !defined(AK_LANES)
  asm("" : "+w"(product));
#else
  asm("" : "+m"(product));
#endif
  return product;
}

// Either NaN gives NaN. Where b is a constant, one instruction is left.
template <class T>
AK_INLINE T maximum(T a, T b) { return b != b ? b : b > a ? b : a; }
template <class T>
AK_INLINE T minimum(T a, T b) { return b != b ? b : b < a ? b : a; }

AK_INLINE Vec abs(Vec x) { return Vec(Mask(x) & 0x7fffffff); }
AK_INLINE Vec with_sign_of(Vec magnitude, Vec x) { return Vec(Mask(magnitude) | (Mask(x) & INT32_MIN)); }

AK_INLINE Vec sqrt(Vec x) {
  for (int lane = 0; lane < W; ++lane) x[lane] = __builtin_sqrtf(x[lane]);
  return x;
}

// Results under 3e-38 are flushed to zero.
AK_INLINE Vec exp(Vec x) {
  constexpr float ROUNDER = 12582912.f;  // adding 1.5 * 2^23 leaves the nearest integer in the low bits
  const Vec clamped = x > 89.f ? splat(89.f) : x;
  const Vec nearest = clamped * 1.44269504f + ROUNDER;
  const Vec n = nearest - ROUNDER;
  const Vec r = clamped - n * 0.693359375f + n * 2.12194440e-4f;  // ln 2 in two parts; |r| < 0.347
  // Twice e^r times 2^(n-1), because 2^128 is no float.
  const Vec twice = polynomial(r, 2.f, 2.f, 1.f, 0.333330392f, 0.0833324194f, 0.0167376827f, 0.00279007364f);
  return x < -86.5f ? Vec{} : twice * Vec((Mask(nearest) + 126) << 23);
}

// 2^x in about half the instructions of exp, for loops that can fold log2(e) into a factor.
// Results under 2^-125 are flushed to zero: subnormal ones would slow what reads them.
AK_INLINE Vec pow2(Vec x) {
  const auto near_zero = [](Vec r) AK_LAMBDA {  // |r| <= 1/2
    return polynomial(r, 1.f, 0.693147004f, 0.240222424f, 0.0555073358f, 0.00967151299f, 0.00132647273f);
  };
#if defined(__AVX512F__) && !defined(AK_LANES)
  Vec n, result;
  asm("vrndscaleps $8, %1, %0" : "=v"(n) : "v"(x));
  asm("vscalefps %2, %1, %0" : "=v"(result) : "v"(near_zero(x - n)), "v"(n));  // an infinite n overrules a NaN
  return x < -125.f ? Vec{} : result;
#else
  constexpr float ROUNDER = 12582912.f;
  const Vec clamped = x > 128.f ? splat(128.f) : x, nearest = clamped + ROUNDER;
  const Vec twice = near_zero(clamped - (nearest - ROUNDER)) * 2.f;
  return x < -125.f ? Vec{} : twice * Vec((Mask(nearest) + 126) << 23);
#endif
}

AK_INLINE Vec log(Vec x) {
  const Mask subnormal = x < 1.17549435e-38f;
  const Mask bits = Mask(subnormal ? x * 8388608.f : x);
  const Mask exponent = (bits - 0x3f3504f3) >> 23;  // leaves a mantissa in [sqrt(1/2), sqrt(2))
  const Vec mantissa = Vec(bits - (exponent << 23));
  const Vec e = __builtin_convertvector(exponent - (subnormal & 23), Vec);
  const Vec s = (mantissa - 1.f) / (mantissa + 1.f);
  const Vec series = s * polynomial(s * s, 2.f, 2.f / 3, 2.f / 5, 2.f / 7, 2.f / 9);
  const Vec finite = e * 0.693359375f + (series - e * 2.12194440e-4f);
  return x > 0.f ? (x == INF ? x : finite) : (x == 0.f ? splat(-INF) : splat(NOT_A_NUMBER));
}

AK_INLINE Vec log1p(Vec x) {
  const Vec sum = 1.f + x;  // the quotient makes up for its rounding
  return ((sum == 1.f) | (x == INF)) ? x : log(sum) * (x / (sum - 1.f));
}

AK_INLINE Vec expm1(Vec x) {
  const Vec series = polynomial(x, 1.f / 2, 1.f / 6, 1.f / 24, 1.f / 120, 1.f / 720, 1.f / 5040, 1.f / 40320);
  return abs(x) < 0.5f ? x * (1.f + x * series) : exp(x) - 1.f;
}

AK_INLINE Vec tanh(Vec x) {
  const Vec a = abs(x), s = x * x;
  const Vec near_zero =
      a + a * s * polynomial(s, -0.333332956f, 0.133317351f, -0.0537607111f, 0.0207000785f, -0.00576699898f);
  return with_sign_of(a < 0.624f ? near_zero : 1.f - 2.f / (exp(a + a) + 1.f), x);
}

AK_INLINE Vec erf(Vec x) {
  const Vec a = abs(x), s = x * x;
  const Vec above = polynomial(s, 1.12837911f, 0.19040218f, 0.0527481884f, 0.00376544474f, 0.000284880778f,
                               2.05014271e-06f);
  const Vec below = polynomial(s, 1.f, 0.502072275f, 0.11410737f, 0.0149688665f, 0.00116249756f, 3.80921956e-05f);
  const Vec ratio = a * above / below;
  return with_sign_of(((a > 3.92f) | (ratio > 1.f)) ? splat(1.f) : ratio, x);  // past 3.92, erf rounds to 1
}

AK_INLINE float abs(float x) { return __builtin_fabsf(x); }
AK_INLINE float sqrt(float x) { return __builtin_sqrtf(x); }
AK_INLINE float exp(float x) { return exp(splat(x))[0]; }
AK_INLINE float log(float x) { return log(splat(x))[0]; }
AK_INLINE float log1p(float x) { return log1p(splat(x))[0]; }
AK_INLINE float expm1(float x) { return expm1(splat(x))[0]; }
AK_INLINE float tanh(float x) { return tanh(splat(x))[0]; }
AK_INLINE float erf(float x) { return erf(splat(x))[0]; }

}  // namespace ak
