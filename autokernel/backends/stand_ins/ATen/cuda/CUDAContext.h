// Most kernels want only the current stream of this header, but torch's own needs every CUDA library's.
#pragma once
#if __has_include(<cublas_v2.h>) && __has_include(<cusparse.h>) && __has_include(<cusolverDn.h>)
#include_next <ATen/cuda/CUDAContext.h>
#else
#warning "stand-in header: this toolkit lacks cuBLAS, cuSPARSE or cuSOLVER"
#include <ATen/Context.h>
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAStream.h>
#define AT_CUDA_CHECK C10_CUDA_CHECK
#endif
