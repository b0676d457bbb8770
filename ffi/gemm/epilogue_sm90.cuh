// From a warpgroup's accumulators to the strips in shared memory.
#pragma once

#include "common/float8.cuh"
#include "common/reduce.cuh"
#include "gemm/activation.cuh"
#include "gemm/tiles_sm90.cuh"

namespace jax_ops {

// The product's operands are of the type In, and its bias and residual of T.
template <class S, class In, class T>
struct Epilogue {
  static constexpr int kOwnRows = 2 * S::kSlabs;                      // that one thread holds
  static constexpr int kSquares = S::kStripColumns / 16 * S::kSlabs;  // in one warp's part of a strip
  static constexpr bool kIsFloat8 = std::is_same_v<In, Float8>;

  float (&sums)[S::kSlabs][S::kWeightRows / 8][4];
  Shared<S>& shared;
  const Params<T>& p;
  int side;
  int& parity;  // of the results that this warpgroup has written

  // One of this thread's accumulators, with all that belongs to its place.
  struct Element {
    float &sum, &value_sum;  // the second differs in a gated tile only
    float residual;
    int row;  // among this thread's
    const Columns<S>& columns;
    int pair;
    bool is_odd;

    __device__ float Of(const float2* pairs) const { return is_odd ? pairs[pair].y : pairs[pair].x; }
    __device__ float Biased(int part = 0) const {
      const float product = part ? value_sum : sum, bias = Of(columns.bias[part]);
      return kIsFloat8 ? fmaf(product, Of(columns.scale[part]), bias) : product + bias;
    }
  };

  // Goes over the tile in squares of 16 x 16, and writes what `visit(Element)` returns as an Out, unless that
  // is void.
  template <class Out, bool kResidual = false, class Visit>
  __device__ void Pass(Visit visit) {
    constexpr bool kWrites = !std::is_void_v<Out>;
    unsigned thread;  // read anew, or the passes would keep their addresses in registers that the sums need
    asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
    const unsigned lane = thread % 32, warp_row = thread % kWarpgroup / 32 * 16;
#pragma unroll
    for (int index = 0; index < S::kStrips; ++index) {
      Strip<S>& strip = shared.strips[index];
      if (kWrites || kResidual) strip.ready[side].Await(parity);
      const auto slab_of = [&](int square) {
        return SharedAddress(shared.values[side % S::kSets][index][square % S::kSlabs]);
      };
      const auto address = [&](int square) {
        return slab_of(square) +
               Swizzled<S::kStripColumns>(warp_row + lane % 16, square / S::kSlabs * 2 + lane / 16);
      };
      // Stored together at the end, because no load of a bias can be scheduled across a store.
      uint32_t squares[kSquares][4] = {};
#pragma unroll
      for (int square = 0; square < kSquares; ++square) {
        if (kResidual) LoadMatrices(squares[square], address(square));
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const int slab = square % S::kSlabs, block = square / S::kSlabs * 2 + i / 2;
          const int tile_block = index * S::kStripColumns / 8 + block;
          const auto element = [&](bool is_odd, float residual) {
            const int slot = i % 2 * 2 + is_odd;
            return Element{sums[slab][tile_block][slot],
                           sums[slab][S::kGated * S::kColumns / 8 + tile_block][slot],
                           residual,
                           2 * slab + i % 2,
                           strip.columns_of(side),
                           int(4 * block + lane % 4),
                           is_odd};
          };
          const float2 residual = UnpackPair<T>(squares[square][i]);
          const float even = visit(element(false, residual.x)), odd = visit(element(true, residual.y));
          squares[square][i] = std::is_same_v<Out, Float8> ? NarrowPair(even, odd) : PackPair<T>(even, odd);
        }
      }
#pragma unroll
      for (int square = 0; square < kSquares; ++square) {
        if constexpr (std::is_same_v<Out, Float8>) {
          const uint32_t chunk = Swizzled<S::kStripColumns / 2>(warp_row + lane / 4, square / S::kSlabs);
          StorePairs(slab_of(square) + chunk + lane % 4 * 2, squares[square]);
        } else if (kWrites) {
          StoreMatrices(address(square), squares[square]);
        }
      }
      if (kWrites) FenceBeforeAsyncAccess(), strip.written[side].Arrive();
    }
    parity ^= kWrites;
  }

  // A square of float8. Shuffling it into the order of stmatrix would take more instructions than this.
  __device__ static void StorePairs(uint32_t address, const uint32_t (&pairs)[4]) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      asm volatile("st.shared.b16 [%0], %1;" ::"r"(address + i % 2 * 8 * S::kStripColumns + i / 2 * 8),
                   "h"(static_cast<uint16_t>(pairs[i])));
    }
  }

  __device__ void WriteSums(int part = 0) {
    Pass<T>([=](Element e) { return e.Biased(part); });
  }

  __device__ void WriteWithResidual() {
    Pass<T, true>([](Element e) { return e.Biased() + e.residual; });
  }

  // The sums that went into a GELU come in as a residual would.
  __device__ void WriteGradient() {
    if (p.activation == Activation::kGelu)
      return Pass<T, true>([](Element e) { return e.sum * RoughGeluSlope(e.residual); });
    Pass<T, true>([](Element e) { return e.sum + e.residual; });
  }

  // The result has the operands' type, as the next product takes it.
  __device__ void WriteActivated() {
    WithActivation<In>(p.activation, [&](auto activate) {
      Pass<In>([&](Element e) {
        const float value = S::kGated ? activate(e.Biased()) * e.Biased(S::kParts - 1) : activate(e.Biased());
        return kIsFloat8 ? value * e.Of(e.columns.last_factor) : value;
      });
    });
  }

  // Each block centres its part of a row on its own mean; the parts then combine by Chan's formula.
  __device__ void WriteNormalized(Statistics<S>& statistics, int round) {
    float mean[kOwnRows] = {}, squares[kOwnRows] = {};
    Pass<void, true>([&](Element e) { return mean[e.row] += e.sum = e.Biased() + e.residual; });
    if (p.writes_sum) Pass<T>([](Element e) { return e.sum; });

    const int columns = ColumnsOf(ClusterRank());
    const float share = p.is_centred ? __fdividef(1, columns) : 0;
#pragma unroll
    for (float& value : mean) value = Sum<4>(value) * share;
    Pass<void>([&](Element e) { return e.sum -= mean[e.row], squares[e.row] += e.sum * e.sum; });
    // Columns past the row's end were zeros. Masking them would cost registers, and T has too few digits for
    // a mean that makes this difference cancel.
#pragma unroll
    for (int row = 0; row < kOwnRows; ++row)
      squares[row] = Relu(Sum<4>(squares[row]) - (S::kColumns - columns) * mean[row] * mean[row]);

    float scale[kOwnRows], shift[kOwnRows];
    Exchange(statistics, round, mean, squares, scale, shift);
    Pass<void>([&](Element e) { return e.sum = fmaf(e.sum, scale[e.row], shift[e.row]); });
    if (p.writes_float8()) {
      SyncThreads(3 + side, kWarpgroup);  // a warp's narrow rows lie where another warp reads its residual
      Pass<Float8>([](Element e) { return e.sum; });
    }
    if (p.norm_weight)
      Pass<T>(
          [](Element e) { return fmaf(e.sum, e.Of(e.columns.last_factor), e.Of(e.columns.last_addend)); });
  }

  __device__ int ColumnsOf(int rank) const { return min(S::kColumns, p.columns - rank * S::kColumns); }

  // Gives what turns this block's centred sums into normalised ones, times the gain. Of the four lanes that
  // hold a row, each talks to the blocks at two distances around the cluster.
  using PerRow = float[kOwnRows];
  __device__ void Exchange(Statistics<S>& statistics, int round, const PerRow& mean, const PerRow& squares,
                           PerRow& scale, PerRow& shift) const {
    const int quad = threadIdx.x % 32 / 4, peer = threadIdx.x % 4, blocks = p.cluster_columns;
    const auto around = [&](int steps) {
      return ClusterRank() + steps - (ClusterRank() + steps >= blocks) * blocks;
    };
    if (threadIdx.x % 32 == 0) statistics.arrived.ArriveExpecting((blocks - 1) * sizeof(statistics.from[0]));
#pragma unroll 1
    for (int distance = 1 + peer; distance < blocks; distance += 4) {
#pragma unroll
      for (int slab = 0; slab < S::kSlabs; ++slab) {
        const float4 own{mean[2 * slab], squares[2 * slab], mean[2 * slab + 1], squares[2 * slab + 1]};
        Send(around(distance), &statistics.from[distance - 1][slab][quad], own, statistics.arrived);
      }
    }
    statistics.arrived.Await(round / S::kSets % 2);

    // The other parts' sums of deviations from this block's mean, and of their squares.
#pragma unroll
    for (int row = 0; row < kOwnRows; ++row) shift[row] = scale[row] = 0;
#pragma unroll 1
    for (int distance = 1 + peer; distance < blocks; distance += 4) {
      const float count = ColumnsOf(around(blocks - distance));
#pragma unroll
      for (int row = 0; row < kOwnRows; ++row) {
        const float2 part =
            reinterpret_cast<const float2*>(&statistics.from[distance - 1][row / 2][quad])[row % 2];
        const float apart = part.x - mean[row];
        shift[row] += count * apart, scale[row] += fmaf(count * apart, apart, part.y);
      }
    }
    const float share = __fdividef(1, p.columns);
#pragma unroll
    for (int row = 0; row < kOwnRows; ++row) {
      const float offset = Sum<4>(shift[row]) * share;
      scale[row] = p.gain * rsqrtf((Sum<4>(scale[row]) + squares[row]) * share - offset * offset + p.epsilon);
      shift[row] = -offset * scale[row];
    }
  }
};

}  // namespace jax_ops
