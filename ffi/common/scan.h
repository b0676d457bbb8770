// Running sums along rows, for both platforms: offsets, ranks and stream compaction.
//
// Scan(device, rows, count, value, emit) calls emit(row, i, before, total) for each i < count, where
// `before` is the sum of value(row, j) over j < i and `total` the sum over the whole row.
#pragma once

#include "common/loops.h"

namespace jax_ops {

template <class Value, class Emit>
void Scan(const Cpu& cpu, int64_t rows, int64_t count, Value value, Emit emit) {
  cpu.ParallelFor(rows, Cpu::Grain(count), [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      int64_t total = 0, before = 0;
      for (int64_t i = 0; i < count; ++i) total += value(row, i);
      for (int64_t i = 0; i < count; before += value(row, i++)) emit(row, i, before, total);
    }
  });
}

#ifdef __CUDACC__
namespace internal {

__device__ inline int64_t WarpRunningSum(int64_t value) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const int64_t earlier = __shfl_up_sync(~0u, value, distance);
    if (threadIdx.x % 32 >= distance) value += earlier;
  }
  return value;
}

// A block to a row, and a stretch of neighbouring items to a thread.
template <class Value, class Emit>
__global__ void __launch_bounds__(1024) ScanKernel(int64_t count, int64_t stretch, Value value, Emit emit) {
  __shared__ int64_t warp_sums[32];
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const int64_t row = blockIdx.x, begin = threadIdx.x * stretch, end = min(begin + stretch, count);
  int64_t own = 0;
  for (int64_t i = begin; i < end; ++i) own += value(row, i);
  const int64_t in_warp = WarpRunningSum(own);
  if (lane == 31) warp_sums[warp] = in_warp;
  __syncthreads();

  const int64_t warp_sum = lane < blockDim.x / 32 ? warp_sums[lane] : 0;
  const int64_t through_warp = WarpRunningSum(warp_sum), total = __shfl_sync(~0u, through_warp, 31);
  int64_t before = __shfl_sync(~0u, through_warp - warp_sum, warp) + in_warp - own;
  for (int64_t i = begin; i < end; before += value(row, i++)) emit(row, i, before, total);
}

}  // namespace internal

template <class Value, class Emit>
void Scan(const Cuda& cuda, int64_t rows, int64_t count, Value value, Emit emit) {
  if (count == 0) return;
  const int threads = 32 * std::min<int64_t>(32, CeilDiv(count, 32));
  Launch(cuda, internal::ScanKernel<Value, Emit>, {rows, threads}, count, CeilDiv(count, threads), value,
         emit);
}
#endif

}  // namespace jax_ops
