// Vector loads and stores of any float type, to and from float registers.
#pragma once

#include "common/tensor.h"

namespace jax_ops {

// Two floats rounded into one register, the first in the low half.
template <class T>
__device__ inline uint32_t PackPair(float low, float high) {
  uint32_t pair;
  if constexpr (std::is_same_v<T, BFloat16>) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

template <class T>
__device__ inline float2 UnpackPair(uint32_t pair) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000)};
  } else {
    return __half22float2(reinterpret_cast<const __half2&>(pair));
  }
}

// kCount neighbouring elements, moved with the widest accesses that their size allows.
template <class T, int kCount>
struct alignas(sizeof(T) * kCount < 16 ? sizeof(T) * kCount : 16) Pack {
  static constexpr bool kPaired = sizeof(T) == 2 && kCount % 2 == 0;
  std::conditional_t<kPaired, uint32_t, T> parts[kPaired ? kCount / 2 : kCount];

  __device__ float operator[](int i) const {
    if constexpr (kPaired) {
      const float2 pair = UnpackPair<T>(parts[i / 2]);
      return i % 2 ? pair.y : pair.x;
    } else {
      return parts[i];
    }
  }
};

template <int kCount, class T>
__device__ inline Pack<T, kCount> LoadPack(const T* from) {
  return *reinterpret_cast<const Pack<T, kCount>*>(from);
}

template <int kCount, class T>
__device__ inline void Load(float (&values)[kCount], const T* from) {
  const auto pack = LoadPack<kCount>(from);
#pragma unroll
  for (int i = 0; i < kCount; ++i) values[i] = pack[i];
}

template <int kCount, class T>
__device__ inline void Load(float (&values)[kCount], Weights<T> weights, int64_t at) {
  if (std::is_same_v<T, float> || weights.is_float) {
    Load(values, static_cast<const float*>(weights.data) + at);
  } else {
    Load(values, static_cast<const T*>(weights.data) + at);
  }
}

template <int kCount, class T>
__device__ inline void Store(T* to, const float (&values)[kCount]) {
  Pack<T, kCount> pack;
  if constexpr (Pack<T, kCount>::kPaired) {
#pragma unroll
    for (int i = 0; i < kCount / 2; ++i) pack.parts[i] = PackPair<T>(values[2 * i], values[2 * i + 1]);
  } else {
#pragma unroll
    for (int i = 0; i < kCount; ++i) pack.parts[i] = T(values[i]);
  }
  *reinterpret_cast<Pack<T, kCount>*>(to) = pack;
}

}  // namespace jax_ops
