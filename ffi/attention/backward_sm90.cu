// Attention's gradients with wgmma. A block's four warps then read each visited row once instead of four
// times, and shared memory's bandwidth, which bounds the mma kernel, no longer does.
#include "attention/backward_half.cuh"
#include "common/hopper.cuh"

namespace jax_ops {
namespace {

template <class T>
struct WgmmaCores {
  static constexpr int kSize = 64, kRowBytes = kSize * sizeof(T);
  static constexpr int kSpan = 64, kRowsTogether = 64;
  // The own rows stay in shared memory: ptxas 13.0 may overwrite a register operand that lives across a loop.
  static constexpr int kOwnStage = 2;

  using Own = const uint16_t*;

  __device__ static void Multiply(float (&products)[kSpan / 8][4], Own own, const uint16_t* rows) {
    BeginProducts();
#pragma unroll
    for (int k = 0; k < kSize / 16; ++k) {
      Wgmma<T>(products, Descriptor<kRowBytes>(own) + 2 * k, Descriptor<kRowBytes>(rows) + 2 * k, k > 0);
    }
  }

  __device__ static void Accumulate(float (&sums)[kSize / 8][4], uint32_t (&factors)[kSpan / 16][4],
                                    const uint16_t* rows) {
    BeginProducts(sums, factors);
#pragma unroll
    for (int k = 0; k < kSpan / 16; ++k) {
      WgmmaTransposed<T>(sums, factors[k], Descriptor<kRowBytes>(rows) + k * kRowBytes);
    }
  }

  __device__ static void Await(auto&... results) {
    CommitProducts();
    AwaitProducts(results...);
  }

  __device__ static void Publish() { FenceBeforeAsyncAccess(); }
};

}  // namespace

void DifferentiateOnHopper(const Cuda& cuda, const AttentionBackward& op) {
  DispatchHalf(op.q.buffer, [&]<class T> { half_backward::Differentiate<T, 64, WgmmaCores<T>>(cuda, op); });
}

}  // namespace jax_ops
