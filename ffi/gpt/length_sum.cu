// A block sums a strip of one sequence's columns: its threads share out the rows, and meet in shared memory.
// There are no atomics, so the bits repeat.
#include "common/launch.cuh"
#include "common/pack.cuh"
#include "gpt/length_sum.h"

namespace jax_ops {
namespace {

constexpr int kLanes = 16;   // threads across a strip
constexpr int kSlices = 16;  // threads down it

template <class T, int kPack>
__global__ void __launch_bounds__(kLanes* kSlices) SumStrips(const T* x, const int32_t* lengths, float* out,
                                                             int64_t height, int64_t width, unsigned strips) {
  __shared__ float partial[kSlices][kLanes * kPack];
  const int lane = threadIdx.x % kLanes, slice = threadIdx.x / kLanes;
  const int64_t b = blockIdx.x / strips, left = int64_t{blockIdx.x % strips} * kLanes * kPack;
  const int64_t length = lengths ? Clamp<int64_t>(lengths[b], 0, height) : height,
                column = left + lane * kPack;

  float sums[kPack] = {};
  if (column < width) {
#pragma unroll 4
    for (int64_t row = slice; row < length; row += kSlices) {
      const auto pack = LoadPack<kPack>(x + (b * height + row) * width + column);
#pragma unroll
      for (int i = 0; i < kPack; ++i) sums[i] += pack[i];
    }
  }
#pragma unroll
  for (int i = 0; i < kPack; ++i) partial[slice][lane * kPack + i] = sums[i];
  __syncthreads();

  if (threadIdx.x >= kLanes * kPack || left + threadIdx.x >= width) return;
  float sum = 0;
#pragma unroll
  for (int i = 0; i < kSlices; ++i) sum += partial[i][threadIdx.x];
  out[b * width + left + threadIdx.x] = sum;
}

}  // namespace

void Run(const Cuda& cuda, const LengthSum& op) {
  DispatchFloat(op.x, [&]<class T> {
    constexpr int kPack = 16 / sizeof(T);
    const int64_t width = op.x.dim(2);
    const bool packed = op.x.aligned() && width % kPack == 0;
    const int64_t strips = CeilDiv(width, kLanes * (packed ? kPack : 1));
    Launch(cuda, packed ? SumStrips<T, kPack> : SumStrips<T, 1>, {op.x.dim(0) * strips, kLanes * kSlices},
           op.x.as<T>(), op.lengths.as<int32_t>(), op.out.as<float>(), op.x.dim(1), width, strips);
  });
}

}  // namespace jax_ops
