// Reductions over kLanes neighbouring threads, in a fixed order. Every thread gets the result.
#pragma once

namespace jax_ops {

// Up to a warp, kLanes is a power of two and the whole warp calls. Beyond that it is the whole block.
template <int kLanes, class Combine>
__device__ inline float Reduce(float value, Combine combine) {
#pragma unroll
  for (int distance = (kLanes < 32 ? kLanes : 32) / 2; distance > 0; distance /= 2) {
    value = combine(value, __shfl_xor_sync(~0u, value, distance));
  }
  if constexpr (kLanes > 32) {
    __shared__ float partial[kLanes / 32];
    __syncthreads();  // the previous reduction may still be read
    if (threadIdx.x % 32 == 0) partial[threadIdx.x / 32] = value;
    __syncthreads();
    value = Reduce<kLanes / 32>(partial[threadIdx.x % (kLanes / 32)], combine);
  }
  return value;
}

template <int kLanes>
__device__ inline float Sum(float value) {
  return Reduce<kLanes>(value, [](float a, float b) { return a + b; });
}

template <int kLanes>
__device__ inline float Max(float value) {
  return Reduce<kLanes>(value, [](float a, float b) { return fmaxf(a, b); });
}

}  // namespace jax_ops
