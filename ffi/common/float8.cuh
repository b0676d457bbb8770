// Rounding to float8.
#pragma once

#include <cuda_fp8.h>

#include "common/tensor.h"

namespace jax_ops {

// The first in the low byte.
__device__ inline uint16_t NarrowPair(float low, float high) {
  return __nv_cvt_float2_to_fp8x2({low, high}, __NV_SATFINITE, __NV_E4M3);
}

// `values` is an array or a Pack.
template <class Values>
__device__ inline void StoreEight(Float8* to, const Values& values) {
  const auto four = [&](int i) {
    return __byte_perm(NarrowPair(values[i], values[i + 1]), NarrowPair(values[i + 2], values[i + 3]),
                       0x5410);
  };
  *reinterpret_cast<uint2*>(to) = {four(0), four(4)};
}

}  // namespace jax_ops
