#include "common/column_sums.h"
#include "common/launch.cuh"
#include "common/reduce.cuh"

namespace jax_ops {
namespace {

// A block takes 32 columns. Each warp sums every 32nd strip, and then one column of what all have found.
__global__ void __launch_bounds__(1024)
    SumStrips(const float* strips, int count, int64_t columns, float* total) {
  __shared__ float sums[32][33];
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const int64_t first = int64_t{blockIdx.x} * 32;
  float sum = 0;
  if (first + lane < columns) {
#pragma unroll 8
    for (int strip = warp; strip < count; strip += 32) sum += strips[strip * columns + first + lane];
  }
  sums[warp][lane] = sum;
  __syncthreads();
  sum = Sum<32>(sums[lane][warp]);
  if (lane == 0 && first + warp < columns) total[first + warp] = sum;
}

}  // namespace

void ColumnSums::Finish(const Cuda& cuda, int strip_count) const {
  Launch(cuda, SumStrips, {CeilDiv(total.size(), 32), 1024}, strips(), strip_count, total.size(),
         total.as<float>());
}

}  // namespace jax_ops
