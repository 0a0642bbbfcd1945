// Stands in for the real ptx.cuh and for CUDA's built-ins. Fragment layouts are those of the PTX ISA,
// "Warp-level matrix instructions", written from its tables and not from the headers that use them.
#pragma once
#include <math.h>
#include <string.h>

#include "machine.h"

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ static  // blocks run one after another
#define __expf expf
#define AK_DEVICE inline
#define AK_UNROLL

static const machine::Dim &threadIdx = machine::place.thread, &blockIdx = machine::place.block,
                          &blockDim = machine::place.threads, &gridDim = machine::place.blocks;

struct alignas(8) uint2 { unsigned x, y; };
struct alignas(16) uint4 { unsigned x, y, z, w; };

struct half {  // not every compiler has _Float16
  unsigned short bits;
  half() = default;
  half(float wide) {
    const float size = fabsf(wide);
    const int power = size < 0x1p-14f ? -14 : ilogbf(size);
    bits = wide != wide ? 0x7FFF : size >= 65520 ? 0x7C00 : (power + 14) * 1024 + lrintf(ldexpf(size, 10 - power));
    bits |= signbit(wide) << 15;
  }
  operator float() const {
    const unsigned rest = bits & 0x7FFF;
    const float size = rest < 0x7C00 ? __builtin_bit_cast(float, rest << 13) * 0x1p112f : rest > 0x7C00 ? NAN : INFINITY;
    return bits >> 15 ? -size : size;
  }
};

struct __nv_bfloat16 {
  unsigned short bits;
  __nv_bfloat16() = default;
  __nv_bfloat16(float wide) {
    const unsigned all = __builtin_bit_cast(unsigned, wide);
    bits = wide != wide ? 0x7FFF : (all + 0x7FFF + (all >> 16 & 1)) >> 16;
  }
  operator float() const { return __builtin_bit_cast(float, unsigned(bits) << 16); }
};

inline void __syncthreads() { machine::block_barrier(); }
[[noreturn]] inline void __trap() { machine::fault("trap"); }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float rsqrtf(float x) { return 1 / sqrtf(x); }

template <class T>
T offered(const machine::Offer& offer) {
  T value;
  memcpy(&value, &offer, sizeof(T));
  return value;
}

template <class T>
T __shfl_sync(unsigned mask, T value, int source, int width = 32) {
  if (~mask) machine::fault("the emulator shuffles only whole warps");
  return offered<T>(machine::exchange(&value, sizeof(T))[machine::lane() / width * width + source % width]);
}

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int distance) {
  return __shfl_sync(mask, value, machine::lane() ^ distance);
}

template <class T>
T __shfl_up_sync(unsigned mask, T value, int distance) {
  return __shfl_sync(mask, value, machine::lane() - (machine::lane() < distance ? 0 : distance));
}

namespace ak {

using bfloat16 = __nv_bfloat16;

template <class T>
T* shared_memory() { return reinterpret_cast<T*>(machine::shared); }

template <class Word>
Word read_word(const void* from) {
  machine::check(from, sizeof(Word), false);
  return *static_cast<const Word*>(from);
}

template <class Word>
void write_word(void* to, Word word) {
  machine::check(to, sizeof(Word), true);
  *static_cast<Word*>(to) = word;
}

inline void copy_async(void* to, const void* from, bool inside = true) {
  machine::check_shared(to, 16);
  machine::check(from, 16, false);  // the ISA does not say that an empty copy may have any address
  machine::start_copy(to, from, inside ? 16 : 0);
}

using machine::commit_copies;

template <int PENDING>
void wait_for_copies() { machine::wait_for_copies(PENDING); }

// Lanes 8 m to 8 m + 7 give the rows of matrix m. Four neighbouring lanes get one row, two elements each.
template <bool TRANSPOSE>
void load_matrices(unsigned (&to)[4], const void* row) {
  machine::check_shared(row, 16);
  const auto* rows = reinterpret_cast<const unsigned short(*)[16]>(machine::exchange(row, 16));
  const int r = machine::lane() / 4, c = machine::lane() % 4 * 2;
  for (int m = 0; m < 4; ++m) {
    const auto* matrix = rows + 8 * m;
    to[m] = TRANSPOSE ? matrix[c][r] | matrix[c + 1][r] << 16 : matrix[r][c] | matrix[r][c + 1] << 16;
  }
}

// With group = lane / 4 and t = lane % 4, mma.m16n8k16 has
//   a0 ... a7 in row group, plus 8 for a2, a3, a6, a7; in column 2 t + (i & 1), plus 8 from a4 on
//   b0 ... b3 in row 2 t + (i & 1), plus 8 from b2 on; in column group
//   c0 ... c3 in row group, plus 8 from c2 on; in column 2 t + (i & 1)
template <class T>
void mma(float (&sums)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
  const unsigned mine[6] = {a[0], a[1], a[2], a[3], b0, b1};
  const auto* lanes = reinterpret_cast<const T(*)[16]>(machine::exchange(mine, sizeof(mine)));
  for (int i = 0; i < 4; ++i) {
    const int row = machine::lane() / 4 + (i >= 2) * 8, column = machine::lane() % 4 * 2 + (i & 1);
    for (int k = 0; k < 16; ++k)
      sums[i] += float(lanes[row % 8 * 4 + k % 8 / 2][(k & 1) + (row >= 8) * 2 + (k >= 8) * 4]) *
                 float(lanes[column * 4 + k % 8 / 2][8 + (k & 1) + (k >= 8) * 2]);
  }
}

struct tf32 {
  float value;
  explicit tf32(float exact) : value(exact) {}
  unsigned rounded() const { return value != value ? 0x7FFFE000 : (__builtin_bit_cast(unsigned, value) + 0x1000) & ~0x1FFF; }
};

// mma.m16n8k8 for tf32 has
//   a0 ... a3 in row group, plus 8 for a1 and a3; in column t, plus 4 for a2 and a3
//   b0, b1 in row t, plus 4 for b1; in column group
template <>
inline void mma<tf32>(float (&sums)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
  const unsigned mine[6] = {a[0], a[1], a[2], a[3], b0, b1};
  const auto* lanes = reinterpret_cast<const float(*)[8]>(machine::exchange(mine, sizeof(mine)));
  for (int i = 0; i < 4; ++i) {
    const int row = machine::lane() / 4 + (i >= 2) * 8, column = machine::lane() % 4 * 2 + (i & 1);
    for (int k = 0; k < 8; ++k)
      sums[i] += lanes[row % 8 * 4 + k % 4][(row >= 8) + (k >= 4) * 2] * lanes[column * 4 + k % 4][4 + (k >= 4)];
  }
}

template <class T>
unsigned pair(float low, float high) {
  return __builtin_bit_cast(unsigned short, T(low)) | __builtin_bit_cast(unsigned short, T(high)) << 16;
}

inline float fast_exp2(float x) { return x < -126 ? 0 : exp2f(x); }
inline float fast_divide(float a, float b) { return a / b; }
inline float maximum(float a, float b) { return a > b || a != a ? a : b; }

}  // namespace ak

// The driver is given the address of each argument. Braces evaluate from left to right.
template <class... Parameters>
void call(void (*kernel)(Parameters...), void** addresses) {
  struct Call {
    Call(void (*kernel)(Parameters...), Parameters... arguments) { kernel(arguments...); }
  };
  Call{kernel, *static_cast<Parameters*>(*addresses++)...};
}
