// Rounding to float8, and widening from it.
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

// Pair 0 to 3 of the eight values in `low` and `high`, exactly, but for NaN. Each is sign-extended to 16 bits
// and shifted into T's fields, and a product corrects the exponent's bias.
template <class T>
__device__ inline uint32_t WidenPair(uint32_t low, uint32_t high, int pair) {
  uint32_t bits;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(bits) : "r"(low), "r"(high), "r"(0x9180 + 0x2222 * pair));
  if constexpr (std::is_same_v<T, BFloat16>) {
    asm("mul.bf16x2 %0, %1, %2;" : "=r"(bits) : "r"(bits << 4 & 0x87f087f0), "r"(0x7b807b80));  // 2^120
  } else {
    asm("mul.f16x2 %0, %1, %2;" : "=r"(bits) : "r"(bits << 7 & 0xbf80bf80), "r"(0x5c005c00));  // 2^8
  }
  return bits;
}

}  // namespace jax_ops
