// One warp's 16 queries, as the tensor-core kernels keep them: the running softmax and the result so far.
// mma and wgmma lay out their accumulators alike, as [columns / 8][4] (see common/mma.cuh).
#pragma once

#include <cfloat>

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
  const auto hide_from = [&](int first_end, int second_end) {
#pragma unroll
    for (int i = 0; i < kTileRows / 2; ++i) {
      const int end = (i % 4 < 2 ? first_end : second_end) - first_key - FragmentColumn(0, 0);
      if (i / 4 * 8 + i % 2 >= end) scores[i / 4][i % 4] = -INFINITY;
    }
  };
  causal ? hide_from(min(keys, position + FragmentRow(0) + 1), min(keys, position + FragmentRow(2) + 1))
         : hide_from(keys, keys);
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
  float top[2] = {-FLT_MAX,
                  -FLT_MAX};  // what exponents are relative to, to base 2; finite, so that -inf stays -inf
  float total[2] = {};        // this thread's share of the denominator

  // Raises the top to the largest of scores * scale, and rescales what came before.
  template <bool kIsFirst = false>
  __device__ void Raise(const Scores& scores, float scale) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      float largest[2] = {scores[0][2 * row], scores[0][2 * row + 1]};
#pragma unroll
      for (int i = 2; i < kTileRows / 4; ++i)
        largest[i % 2] = fmaxf(largest[i % 2], scores[i / 2][2 * row + i % 2]);
      const float old_top = top[row];
      top[row] = fmaxf(old_top, Max<4>(fmaxf(largest[0], largest[1])) * scale);
      if (kIsFirst) continue;
      const float decay = Exp2(old_top - top[row]);
      total[row] *= decay;
#pragma unroll
      for (int i = 0; i < kHeadSize / 4; ++i) out[i / 2][2 * row + i % 2] *= decay;
    }
  }

  // weights = 2^(scores * scale - top); returns this thread's sums of them.
  __device__ float2 Exponentiate(Scores& weights, const Scores& scores, float scale) const {
    float sums[2];
#pragma unroll
    for (int i = 0; i < kTileRows / 2; ++i) {
      const int row = i % 4 / 2;
      const float weight = weights[i / 4][i % 4] = Exp2(fmaf(scores[i / 4][i % 4], scale, -top[row]));
      sums[row] = i < 4 && i % 2 == 0 ? weight : sums[row] + weight;
    }
    return {sums[0], sums[1]};
  }

  __device__ void Count(float2 sums) { total[0] += sums.x, total[1] += sums.y; }

  // The top need not be the maximum, only close enough that no weight overflows T. So after the first step it
  // is kept until a sum shows otherwise, which saves finding maxima and rescaling: two fifths of the
  // instructions.
  __device__ void Step(Probabilities& probabilities, const Scores& scores, float scale, bool is_first) {
    if (is_first) Raise<true>(scores, scale);
    for (bool is_raised = is_first;; is_raised = true) {
      Scores weights;
      const float2 sums = Exponentiate(weights, scores, scale);
      Round<T>(probabilities, weights);
      if (is_raised || !__any_sync(~0u, fmaxf(sums.x, sums.y) > 0x1p15f)) return Count(sums);
      Raise(scores, scale);
    }
  }

  // Writes the tile's real rows. They pass through this warp's rows of `staging`, a swizzled tile in shared
  // memory, so that global memory sees whole rows of a head. A query that saw no key has a zero sum and
  // result.
  __device__ void Write(const Attention& op, int first_query, int queries, int head, char* staging) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float sum = Sum<4>(total[half]), factor = __fdividef(op.dropout.boost, fmaxf(sum, 0x1p-100f));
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
