// Attention's gradients with mma, for every GPU from sm_80 on, and the choice among the CUDA kernels.
#include "attention/backward_half.cuh"

namespace jax_ops {
namespace {

template <class T, int kSize>
struct MmaCores {
  static constexpr int kSpan = kSize == 128 ? 16 : 32;  // as the registers allow
  static constexpr int kRowsTogether = 16;
  static constexpr int kOwnStage = 1;  // which the first step leaves free: the rows move on into registers

  struct Own {
    uint32_t fragments[kSize / 16][4];
    __device__ explicit Own(const uint16_t* tile) { LoadQueries<kSize>(fragments, SharedAddress(tile)); }
  };

  __device__ static void Multiply(float (&products)[kSpan / 8][4], const Own& own, const uint16_t* rows) {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int i = 0; i < kSpan / 2; ++i) products[i / 4][i % 4] = 0;
#pragma unroll
    for (int k = 0; k < kSize / 16; ++k) {
#pragma unroll
      for (int n = 0; n < kSpan / 16; ++n) {
        uint32_t b[4];
        LoadMatrices(b, SharedAddress(rows + n * 16 * kSize) +
                            Swizzled<kSize>(lane / 16 * 8 + lane % 8, 2 * k + lane / 8 % 2));
        Mma<T>(products[2 * n], own.fragments[k], b[0], b[1]);
        Mma<T>(products[2 * n + 1], own.fragments[k], b[2], b[3]);
      }
    }
  }

  __device__ static void Accumulate(float (&sums)[kSize / 8][4], const uint32_t (&factors)[kSpan / 16][4],
                                    const uint16_t* rows) {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int k = 0; k < kSpan / 16; ++k) {
#pragma unroll
      for (int n = 0; n < kSize / 16; ++n) {
        uint32_t b[4];
        LoadMatricesTransposed(
            b, SharedAddress(rows + k * 16 * kSize) + Swizzled<kSize>(lane % 16, 2 * n + lane / 16));
        Mma<T>(sums[2 * n], factors[k], b[0], b[1]);
        Mma<T>(sums[2 * n + 1], factors[k], b[2], b[3]);
      }
    }
  }

  __device__ static void Await(auto&...) {}
  __device__ static void Publish() {}
};

}  // namespace

void Run(const Cuda& cuda, const AttentionBackward& op) {
  const Heads buffers[] = {op.q, op.k, op.v, op.out, op.d_out, op.d_q, op.d_k, op.d_v};
  const bool fits = op.q.buffer.type != Type::kFloat32 &&
                    (op.head_size == 32 || op.head_size == 64 || op.head_size == 128) &&
                    std::ranges::all_of(buffers, [](const Heads& heads) { return heads.buffer.aligned(); });
  if (!fits) return DifferentiateExactly(cuda, op);
  if (cuda.capability == 90 && op.head_size == 64) return DifferentiateOnHopper(cuda, op);
  DispatchHalf(op.q.buffer, [&]<class T> {
    DispatchAtLeast<32, 64, 128>(op.head_size, [&]<int kSize> {
      half_backward::Differentiate<T, kSize, MmaCores<T, kSize>>(cuda, op);
    });
  });
}

}  // namespace jax_ops
