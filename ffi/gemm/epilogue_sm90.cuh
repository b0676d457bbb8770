// From a warpgroup's accumulators to the strips in shared memory.
#pragma once

#include "common/reduce.cuh"
#include "gemm/activation.cuh"
#include "gemm/gelu_backward.h"
#include "gemm/tiles_sm90.cuh"

namespace jax_ops {

template <class S, class T>
struct Epilogue {
  static constexpr int kOwnRows = 2 * S::kSlabs;                      // that one thread holds
  static constexpr int kSquares = S::kStripColumns / 16 * S::kSlabs;  // in one warp's part of a strip

  float (&sums)[S::kSlabs][S::kWeightRows / 8][4];
  Shared<S>& shared;
  int side;
  int& parity;  // of the results that this warpgroup has written

  // Goes over the tile in squares of 16 x 16. `element(sum, row, strip, pair, odd, residual)` sees each
  // accumulator with this thread's row, and its column as the `odd` half of a `pair` in a `strip`. With
  // kWrite, what it returns is the result. In a gated tile it is `element(gate, value)`, with the biases
  // added.
  template <bool kAwait, bool kResidual, bool kWrite, class Element>
  __device__ void Pass(Element element) {
    const int lane = threadIdx.x % 32, lane_row = threadIdx.x % kWarpgroup / 32 * 16 + lane % 16;
#pragma unroll
    for (int index = 0; index < S::kStrips; ++index) {
      Strip<S>& strip = shared.strips[index];
      if (kAwait) strip.ready[side].Await(parity);
      const auto address = [&](int square) {
        return SharedAddress(strip.values[square % S::kSlabs]) +
               Swizzled<S::kStripColumns>(lane_row, square / S::kSlabs * 2 + lane / 16);
      };
      // Stored together at the end, because no load of a bias can be scheduled across a store.
      uint32_t squares[kSquares][4] = {};
#pragma unroll
      for (int square = 0; square < kSquares; ++square) {
        if (kResidual) LoadMatrices(squares[square], address(square));
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const int slab = square % S::kSlabs, block = square / S::kSlabs * 2 + i / 2;
          const int pair = 4 * block + lane % 4;
          const int tile_block = index * S::kStripColumns / 8 + block;
          float* own = &sums[slab][tile_block][i % 2 * 2];
          if constexpr (S::kGated) {
            const float* value = &sums[slab][S::kColumns / 8 + tile_block][i % 2 * 2];
            const float2 gate_bias = strip.bias[0][pair], value_bias = strip.bias[1][pair];
            squares[square][i] = PackPair<T>(element(own[0] + gate_bias.x, value[0] + value_bias.x),
                                             element(own[1] + gate_bias.y, value[1] + value_bias.y));
          } else {
            const int row = 2 * slab + i % 2;
            const float2 residual = UnpackPair<T>(squares[square][i]);
            squares[square][i] = PackPair<T>(element(own[0], row, strip, pair, false, residual.x),
                                             element(own[1], row, strip, pair, true, residual.y));
          }
        }
      }
      if (kWrite) {
#pragma unroll
        for (int square = 0; square < kSquares; ++square) StoreMatrices(address(square), squares[square]);
        FenceBeforeAsyncAccess();
        strip.written.Arrive();
      }
    }
    parity ^= kWrite;
  }

  __device__ static float Half(float2 pair, bool odd) { return odd ? pair.y : pair.x; }

  template <bool kResidual, class Activate>
  __device__ void Write(Activate activate) {
    Pass<true, kResidual, true>(
        [&](float sum, int, const Strip<S>& strip, int pair, bool odd, float residual) {
          sum = activate(sum + Half(strip.bias[0][pair], odd));
          return kResidual ? sum + residual : sum;
        });
  }

  // The sums that went into the GELU come in as a residual would.
  __device__ void WriteGeluGradient() {
    Pass<true, true, true>(
        [](float sum, int, const Strip<S>&, int, bool, float before) { return sum * GeluSlope(before); });
  }

  __device__ void WriteGated(const Params<T>& p) {
    if (p.out_count > 1) {
      Pass<true, false, true>([](float gate, float) { return gate; });
      Pass<true, false, true>([](float, float value) { return value; });
    }
    WithActivation<T>(p.activation, [&](auto activate) {
      Pass<true, false, true>([&](float gate, float value) { return activate(gate) * value; });
    });
  }

  // Each block centres its part of a row on its own mean; the parts then combine by Chan's formula.
  __device__ void WriteNormalized(const Params<T>& p, Statistics<S>& statistics) {
    float mean[kOwnRows] = {}, squares[kOwnRows] = {};
    Pass<true, true, false>(
        [&](float& sum, int row, const Strip<S>& strip, int pair, bool odd, float residual) {
          return mean[row] += sum += Half(strip.bias[0][pair], odd) + residual;
        });
#pragma unroll
    for (float& value : mean) value = Sum<4>(value) * (1.f / S::kColumns);
    Pass<false, false, false>(
        [&](float& sum, int row, auto&&...) { return sum -= mean[row], squares[row] += sum * sum; });
#pragma unroll
    for (float& value : squares) value = Sum<4>(value);

    const int quad = threadIdx.x % 32 / 4, peer = threadIdx.x % 4;
    if (threadIdx.x % 32 == 0)
      statistics.arrived.ArriveExpecting(p.cluster_columns * sizeof(statistics.from[0]));
#pragma unroll
    for (int slab = 0; slab < S::kSlabs && peer < p.cluster_columns; ++slab) {
      const float4 own{mean[2 * slab], squares[2 * slab], mean[2 * slab + 1], squares[2 * slab + 1]};
      Send(peer, &statistics.from[ClusterRank()][slab][quad], own, statistics.arrived);
    }
    statistics.arrived.Await(parity);

    // The quad's four lanes cover the cluster's two or four blocks evenly.
    float scale[kOwnRows], shift[kOwnRows];
#pragma unroll
    for (int row = 0; row < kOwnRows; ++row) {
      const float2 part = reinterpret_cast<const float2*>(
          &statistics.from[peer & (p.cluster_columns - 1)][row / 2][quad])[row % 2];
      const float whole_mean = Sum<4>(part.x) / 4, apart = part.x - whole_mean;
      scale[row] = rsqrtf(Sum<4>(part.y * (1.f / S::kColumns) + apart * apart) / 4 + p.epsilon);
      shift[row] = (mean[row] - whole_mean) * scale[row];
    }
    Pass<false, false, true>([&](float sum, int row, const Strip<S>& strip, int pair, bool odd, float) {
      return fmaf(fmaf(sum, scale[row], shift[row]), Half(strip.norm_weight[pair], odd),
                  Half(strip.norm_bias[pair], odd));
    });
  }
};

}  // namespace jax_ops
