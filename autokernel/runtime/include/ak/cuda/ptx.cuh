// Single instructions. The other headers reach the hardware only through these and CUDA's built-in functions.
#pragma once
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#define AK_DEVICE __device__ __forceinline__
#define AK_UNROLL _Pragma("unroll")

namespace ak {

using bfloat16 = __nv_bfloat16;

// The launch's dynamic shared memory.
template <class T>
AK_DEVICE T* shared_memory() {
  extern __shared__ __align__(128) unsigned char dynamic_shared_bytes[];
  return reinterpret_cast<T*>(dynamic_shared_bytes);
}

template <class Word>
AK_DEVICE Word read_word(const void* from) { return *static_cast<const Word*>(from); }

template <class Word>
AK_DEVICE void write_word(void* to, Word word) { *static_cast<Word*>(to) = word; }

// Starts a copy of 16 aligned bytes from global to shared memory. Unless `inside`, it writes zeros.
AK_DEVICE void copy_async(void* to, const void* from, bool inside = true) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(unsigned(__cvta_generic_to_shared(to))),
               "l"(__cvta_generic_to_global(from)), "r"(inside ? 16 : 0)
               : "memory");
}

// Closes a group of this thread's copies.
AK_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all but the last PENDING groups of this thread. Other threads' copies need a barrier too.
template <int PENDING>
AK_DEVICE void wait_for_copies() { asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory"); }

// Four 8x8 matrices of 16-bit values. Lane l points at row l % 8 of matrix l / 8 in shared memory.
// It gets, of each matrix or its transpose, the pair in row l / 4 from column l % 4 * 2.
template <bool TRANSPOSE>
AK_DEVICE void load_matrices(unsigned (&to)[4], const void* row) {
  const unsigned address = __cvta_generic_to_shared(row);
  if constexpr (TRANSPOSE)
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(address) : "memory");
  else
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(address) : "memory");
}

// sums (16x8) += a (16x16) * b (16x8), by a whole warp, in the fragment layouts of mma.m16n8k16.
// pair<T> rounds two floats into one register of such a fragment.
template <class T>
AK_DEVICE void mma(float (&sums)[4], const unsigned (&a)[4], unsigned b0, unsigned b1);
template <class T>
AK_DEVICE unsigned pair(float low, float high);

#define AK_TENSOR_TYPE(T, name)                                                                        \
  template <>                                                                                          \
  AK_DEVICE void mma<T>(float (&sums)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {          \
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." name "." name ".f32 "                        \
                 "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                     \
                 : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                          \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));                      \
  }                                                                                                    \
  template <>                                                                                          \
  AK_DEVICE unsigned pair<T>(float low, float high) {                                                  \
    unsigned both;                                                                                     \
    asm("cvt.rn." name "x2.f32 %0, %1, %2;" : "=r"(both) : "f"(high), "f"(low));                       \
    return both;                                                                                       \
  }
AK_TENSOR_TYPE(half, "f16")
AK_TENSOR_TYPE(bfloat16, "bf16")
#undef AK_TENSOR_TYPE

// An fp32 element that products round to ten bits of mantissa, which lets tensor cores take it.
struct tf32 {
  float value;
  AK_DEVICE explicit tf32(float exact) : value(exact) {}
  AK_DEVICE unsigned rounded() const {
    unsigned bits;
    asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
    return bits;
  }
};

// sums (16x8) += a (16x8) * b (8x8), in the fragment layouts of mma.m16n8k8.
template <>
AK_DEVICE void mma<tf32>(float (&sums)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
  asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 "
               "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
               : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// Within 2 ulp. Results under 2^-126 become zero.
AK_DEVICE float fast_exp2(float x) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x));
  return power;
}

// Within 2 ulp over the whole range, and with no branch.
AK_DEVICE float fast_divide(float a, float b) {
  float quotient;
  asm("div.full.f32 %0, %1, %2;" : "=f"(quotient) : "f"(a), "f"(b));
  return quotient;
}

// As in PyTorch, a NaN wins.
AK_DEVICE float maximum(float a, float b) {
#if __CUDA_ARCH__ >= 800
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
#else
  return a > b || a != a ? a : b;
#endif
}

}  // namespace ak
