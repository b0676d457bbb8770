// A thread keeps 8 columns and takes every strips-th row, so that the whole grid streams through memory
// together.
#include "common/launch.cuh"
#include "common/pack.cuh"
#include "gemm/gelu_backward.h"

namespace jax_ops {
namespace {

constexpr int kPack = 8, kRowsInFlight = 2, kThreads = 128, kResidentBlocks = 8;

template <class T>
__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    GeluGradient(const T* sums, const T* cotangent, T* d_sums, float* d_bias, int64_t size, int64_t stride) {
  const int64_t first = GlobalThread() * kPack;
  if (first >= stride) return;
  float totals[kPack] = {};
  for (int64_t at = first; at < size; at += kRowsInFlight * stride) {
    Pack<T, kPack> x[kRowsInFlight], dy[kRowsInFlight];
#pragma unroll
    for (int row = 0; row < kRowsInFlight; ++row) {
      if (at + row * stride >= size) break;
      x[row] = LoadPack<kPack>(sums + at + row * stride),
      dy[row] = LoadPack<kPack>(cotangent + at + row * stride);
    }
#pragma unroll
    for (int row = 0; row < kRowsInFlight; ++row) {
      if (at + row * stride >= size) break;
      float gradient[kPack];
#pragma unroll
      for (int i = 0; i < kPack; ++i) totals[i] += gradient[i] = dy[row][i] * GeluSlope(x[row][i]);
      Store(d_sums + at + row * stride, gradient);
    }
  }
  Store(d_bias + first, totals);
}

}  // namespace

void Run(const Cuda& cuda, const GeluBackward& op) {
  const int64_t width = op.sums.dim(-1),
                resident = int64_t{cuda.multiprocessors} * kResidentBlocks * kThreads;
  Require(width % kPack == 0 && op.sums.aligned() && op.cotangent.aligned() && op.d_sums.aligned(),
          "the rows are not 16-byte aligned");
  const int strips =
      op.d_bias.Strips(std::min(op.sums.size(0, -1), std::max<int64_t>(1, resident * kPack / width)));
  DispatchFloat(op.sums, [&]<class T> {
    Launch(cuda, GeluGradient<T>, {CeilDiv(strips * width / kPack, kThreads), kThreads}, op.sums.as<T>(),
           op.cotangent.as<T>(), op.d_sums.as<T>(), op.d_bias.strips(), op.sums.size(), strips * width);
  });
  op.d_bias.Finish(cuda, strips);
}

}  // namespace jax_ops
