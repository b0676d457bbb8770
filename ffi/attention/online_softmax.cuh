// One warp's 16 queries, as the tensor-core kernels keep them: the running softmax and the result so far.
// mma and wgmma lay out their accumulators alike, as [columns / 8][4] (see common/mma.cuh).
#pragma once

#include "attention/forward.cuh"
#include "common/mma.cuh"
#include "common/reduce.cuh"

namespace jax_ops {

using Scores = float[kTileRows / 8][4];
using Probabilities = uint32_t[kTileRows / 16][4];  // as the left operands of P @ V

// The row (of the tile) and the column that element [block][i] of this thread's accumulator holds.
__device__ inline int FragmentRow(int i) {
  return threadIdx.x % 128 / 32 * 16 + threadIdx.x % 32 / 4 + i / 2 * 8;
}
__device__ inline int FragmentColumn(int block, int i) { return 8 * block + threadIdx.x % 4 * 2 + i % 2; }

template <int kHeadSize>
__device__ inline void LoadQueries(uint32_t (&q)[kHeadSize / 16][4], uint32_t tile) {
  const int lane = threadIdx.x % 32, row = threadIdx.x % 128 / 32 * 16 + lane % 16;
#pragma unroll
  for (int k = 0; k < kHeadSize / 16; ++k)
    LoadMatrices(q[k], tile + Swizzled<kHeadSize>(row, 2 * k + lane / 16));
}

// Hides the keys that the step from `first_key` on holds past the sequence's end, or in a query's future.
__device__ inline void Mask(Scores& scores, int first_key, int keys, int position, bool causal) {
  if (first_key + kTileRows <= (causal ? min(keys, position + 1) : keys)) return;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int end =
        (causal ? min(keys, position + FragmentRow(i) + 1) : keys) - first_key - FragmentColumn(0, i);
#pragma unroll
    for (int block = 0; block < kTileRows / 8; ++block) {
      if (8 * block >= end) scores[block][i] = -INFINITY;
    }
  }
}

template <class T>
__device__ inline void Round(Probabilities& probabilities, const Scores& scores) {
#pragma unroll
  for (int i = 0; i < kTileRows / 4; ++i) {
    probabilities[i / 4][i % 4] = PackPair<T>(scores[i / 2][i % 2 * 2], scores[i / 2][i % 2 * 2 + 1]);
  }
}

template <class T, int kHeadSize>
struct OnlineSoftmax {
  float out[kHeadSize / 8][4] = {};
  float top[2] = {-INFINITY, -INFINITY};  // the largest exponent so far, to base 2
  float total[2] = {};                    // this thread's share of the denominator

  // Turns scores into 2^(scores * scale - top), and returns what the new top does to earlier weights.
  __device__ float2 Exponentiate(Scores& scores, float scale) {
    float decay[2];
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      float largest[2] = {scores[0][2 * row], scores[0][2 * row + 1]};
#pragma unroll
      for (int i = 2; i < kTileRows / 4; ++i)
        largest[i % 2] = fmaxf(largest[i % 2], scores[i / 2][2 * row + i % 2]);
      const float new_top = fmaxf(top[row], Max<4>(fmaxf(largest[0], largest[1])) * scale);
      const float shift = new_top == -INFINITY ? 0 : new_top;
      decay[row] = Exp2(top[row] - shift);
      top[row] = new_top;
      total[row] *= decay[row];
#pragma unroll
      for (int i = 0; i < kTileRows / 4; ++i) {
        float& score = scores[i / 2][2 * row + i % 2];
        total[row] += score = Exp2(fmaf(score, scale, -shift));
      }
    }
    return {decay[0], decay[1]};
  }

  __device__ void Rescale(float2 decay) {
#pragma unroll
    for (int i = 0; i < kHeadSize / 2; ++i) out[i / 4][i % 4] *= i % 4 < 2 ? decay.x : decay.y;
  }

  // Writes the tile's real rows. They pass through this warp's rows of `staging`, a swizzled tile in shared
  // memory, so that global memory sees whole rows of a head.
  __device__ void Write(const Attention& op, int first_query, int queries, int head, char* staging) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float sum = Sum<4>(total[half]), factor = sum == 0 ? 0 : __fdividef(op.dropout.boost, sum);
      const int row = FragmentRow(2 * half);
#pragma unroll
      for (int block = 0; block < kHeadSize / 8; ++block) {
        *reinterpret_cast<uint32_t*>(staging + Swizzled<kHeadSize>(row, block) + threadIdx.x % 4 * 4) =
            PackPair<T>(out[block][2 * half] * factor, out[block][2 * half + 1] * factor);
      }
      if (op.log_sum_exp && row < queries && threadIdx.x % 4 == 0) {
        op.log_sum_exp[head * op.queries.capacity + first_query + row] =
            (top[half] + __log2f(sum)) * (1 / kLog2E);
      }
    }
    __syncwarp();
    constexpr int kChunks = kHeadSize / 8, kRowsAtOnce = 32 / kChunks;
    const int chunk = threadIdx.x % kChunks,
              first_row = threadIdx.x % 128 / 32 * 16 + threadIdx.x % 32 / kChunks;
    T* to = op.out.at<T>(first_query + first_row, head) + 8 * chunk;
#pragma unroll
    for (int step = 0; step < 16; step += kRowsAtOnce) {
      const uint4 values =
          *reinterpret_cast<const uint4*>(staging + Swizzled<kHeadSize>(first_row + step, chunk));
      if (first_row + step < queries) *reinterpret_cast<uint4*>(to + step * op.out.row_stride()) = values;
    }
    __syncwarp();
  }
};

}  // namespace jax_ops
