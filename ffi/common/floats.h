// The narrow float types as plain storage, for host and device alike. Arithmetic is done in float.
#pragma once

#include <bit>
#include <cstdint>

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#define HOST_DEVICE __host__ __device__
#else
#define HOST_DEVICE
#endif

namespace jax_ops {

struct BFloat16 {
  uint16_t bits;

  BFloat16() = default;
  HOST_DEVICE explicit BFloat16(float value) {
#ifdef __CUDA_ARCH__
    bits = __bfloat16_as_ushort(__float2bfloat16(value));
#else
    const auto wide = std::bit_cast<uint32_t>(value);
    bits = value != value ? 0x7fc0 : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
#endif
  }
  HOST_DEVICE operator float() const {
#ifdef __CUDA_ARCH__
    return __uint_as_float(uint32_t{bits} << 16);
#else
    return std::bit_cast<float>(uint32_t{bits} << 16);
#endif
  }
};

struct Float16 {
  uint16_t bits;

  Float16() = default;
  HOST_DEVICE explicit Float16(float value) {
#ifdef __CUDA_ARCH__
    bits = __half_as_ushort(__float2half(value));
#else
    const auto wide = std::bit_cast<uint32_t>(value);
    const uint32_t magnitude = wide & 0x7fffffff;
    // Adding 0.5 leaves a subnormal half, rounded to even, in the float's low bits.
    const uint32_t subnormal = std::bit_cast<uint32_t>(std::bit_cast<float>(magnitude) + 0.5f) - 0x3f000000;
    const uint32_t normal = (magnitude - (112u << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
    const uint32_t special = magnitude > 0x7f800000 ? 0x7e00 : 0x7c00;
    bits = (wide >> 16 & 0x8000) | (magnitude >= 143u << 23  ? special
                                    : magnitude < 113u << 23 ? subnormal
                                                             : normal);
#endif
  }
  HOST_DEVICE operator float() const {
#ifdef __CUDA_ARCH__
    return __half2float(__ushort_as_half(bits));
#else
    const uint32_t magnitude = bits & 0x7fff;
    const float finite =
        magnitude < 0x400 ? magnitude * 0x1p-24f : std::bit_cast<float>((magnitude << 13) + (112u << 23));
    const uint32_t wide =
        magnitude >= 0x7c00 ? magnitude << 13 | 0x7f800000 : std::bit_cast<uint32_t>(finite);
    return std::bit_cast<float>(wide | uint32_t(bits & 0x8000) << 16);
#endif
  }
};

// E4M3, without infinities. Only CUDA kernels read and write it.
struct Float8 {
  static constexpr float kLargest = 448;
  uint8_t bits;
};

}  // namespace jax_ops
