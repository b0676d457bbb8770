// The linear layer for few rows on Hopper. Its time is that of reading the weights, so they stream through a
// ring in shared memory, which fills while the kernel before still runs.
//
// The product is transposed: the weights are wgmma's 64 rows, and the input's rows its columns, of which
// there may be few. A block has one tile. Where tiles are too few to fill the GPU, the blocks of a cluster
// split the depth of one, and add up their sums through each other's shared memory, in a fixed order.
#pragma once

#include "common/float8.cuh"
#include "common/hopper.cuh"
#include "common/load_if.cuh"
#include "common/reduce.cuh"
#include "gemm/activation.cuh"
#include "gemm/step_linear.h"

namespace jax_ops::stream {

inline constexpr int kBoxDepth = 64;  // in 16-bit words
inline constexpr int kMostSplits = 8;

// A tile of kRowCount rows of the type Wide, times weights of the type W.
template <class W, class Wide, int kRowCount>
struct Shape {
  using T = Wide;
  static constexpr int kRows = kRowCount;
  // Float8 is widened in registers, which takes two warpgroups to keep up with the memory.
  static constexpr bool kWidens = std::is_same_v<W, Float8>;
  static constexpr int kWarps = kWidens ? 8 : 4, kThreads = 32 * kWarps;  // besides the loader
  static constexpr int kWeightRows = 16 * kWarps;
  static constexpr int kInputBoxes = 2 / sizeof(W);  // that are as deep as a box of weights
  // The second block of a multiprocessor is often the next kernel's.
  static constexpr int kResidents = kWidens && kRows > 64 ? 1 : 2;
  static constexpr int kStages =
      (220 << 10) / kResidents / (2 * kBoxDepth * (kWeightRows + kInputBoxes * kRows));
  static constexpr bool kMayNormalize = kRows == 16;
};

template <class T>
struct Params {
  CUtensorMap weight, input;
  const float *scale, *out_scale;
  const T *bias, *residual;
  T* out;
  struct {
    const T *row, *weight, *bias;  // without the row there is no norm
    int width;
    float epsilon, gain;  // beside float8 weights, the gain stands for the weight and the bias
    bool is_centred;
  } norm;
  int rows, columns;  // of the result
  int steps, splits, row_tiles;
  Activation activation;
  bool gated;
};

template <class S>
struct Shared {
  struct Operands {
    alignas(1024) uint16_t weights[S::kStages][S::kWeightRows][kBoxDepth];
    uint16_t inputs[S::kStages][S::kInputBoxes][S::kRows][kBoxDepth];  // or the one normalised row
  };
  union {
    Operands operands;
    float sums[S::kRows][S::kWeightRows + 4];  // the padding spreads a warp's stores over all banks
  };
  float scale[S::kWeightRows], bias[S::kWeightRows], out_scale[S::kWeightRows];
  float warp_totals[2][S::kWarps];
  Ring<S::kStages> ring;
};

// What one block does. A gated tile has its columns' gates in its first half, and their values in the second.
template <class S>
class Block {
  using T = S::T;
  using Cursor = Ring<S::kStages>::Cursor;
  using Sums = float[S::kRows / 8][4];
  static constexpr int kHalf = S::kWeightRows / 2;

 public:
  __device__ Block(Shared<S>& shared, const Params<T>& p)
      : shared_(shared),
        p_(p),
        row_(ClusterIndex() % p.row_tiles * S::kRows),
        rows_(min(S::kRows, p.rows - row_)),
        column_(ClusterIndex() / p.row_tiles * columns()),
        first_step_(p.steps * ClusterRank() / p.splits),
        steps_(p.steps * (ClusterRank() + 1) / p.splits - first_step_) {}

  // By one thread.
  __device__ void Load() const {
    auto& [weights, inputs] = shared_.operands;
    const Eviction eviction = p_.row_tiles == 1 ? Eviction::kFirst : Eviction::kNormal;
    const auto load_weights = [&](int step, int stage) {
      Barrier& full = shared_.ring.full[stage];
      full.ArriveExpecting(sizeof(weights[0]) + (normalizes() ? 0 : sizeof(inputs[0])));
      for (int half = 0; half < 2; ++half) {
        const int2 at{(first_step_ + step) * kBoxDepth, WeightRow(half * kHalf)};
        LoadBox(weights[stage][half * kHalf], p_.weight, full, at, 1, eviction);
      }
    };
#pragma unroll 1
    for (int step = 0; step < min(steps_, S::kStages); ++step) load_weights(step, step);
    AwaitPredecessor();
    Cursor at;
#pragma unroll 1
    for (int step = 0; step < steps_; ++step, at.Advance()) {
      if (step >= S::kStages) shared_.ring.AwaitEmpty(at), load_weights(step, at.stage);
      for (int box = 0; box < S::kInputBoxes && !normalizes(); ++box)
        LoadBox(inputs[at.stage][box], p_.input, shared_.ring.full[at.stage],
                int2{InputDepth(step, box), row_});
    }
  }

  __device__ void Compute() const {
    LoadColumns();
    normalizes() ? Normalize() : AwaitPredecessor();
    const Quad first{*this};
    const Pack<T, 4> residual = LoadResidual(first);
    Sums sums = {};
    Multiply(sums);
    Share(sums);
    Finish(first, residual);
    if (p_.splits > 1) SyncCluster();  // the others may still read this block's sums
  }

 private:
  // Four neighbouring results, which one thread finishes. The blocks of a cluster take the rows in turn.
  struct Quad {
    int row, column, row_stride;  // in the tile

    __device__ Quad(const Block& block) {
      const unsigned across = block.columns() / 4;
      row = threadIdx.x / across * block.p_.splits + ClusterRank();
      column = threadIdx.x % across * 4;
      row_stride = S::kThreads / across * block.p_.splits;
    }
  };

  __device__ int columns() const { return S::kWeightRows >> p_.gated; }
  __device__ bool normalizes() const { return S::kMayNormalize && p_.norm.row; }
  __device__ int WeightRow(int slot) const {
    return column_ + slot + (p_.gated && slot >= kHalf ? p_.columns - kHalf : 0);
  }
  __device__ int InputDepth(int step, int box) const {
    return ((first_step_ + step) * S::kInputBoxes + box) * kBoxDepth;
  }
  __device__ bool Exists(Quad quad) const { return quad.row < rows_ && column_ + quad.column < p_.columns; }
  __device__ int64_t Offset(Quad quad) const {
    return int64_t{row_ + quad.row} * p_.columns + column_ + quad.column;
  }
  __device__ static void Sync() { SyncThreads(1, S::kThreads); }

  __device__ void LoadColumns() const {
    const int slot = threadIdx.x, row = min(WeightRow(slot), (p_.columns << p_.gated) - 1);
    if (slot >= S::kWeightRows) return;
    const float bias = p_.bias ? p_.bias[row] : 0.f;
    if constexpr (S::kWidens) {
      const float scale = p_.scale[row];
      shared_.out_scale[slot] = p_.out_scale ? p_.out_scale[min(row, p_.columns - 1)] : 1;
      shared_.scale[slot] = scale;
    }
    shared_.bias[slot] = bias;
  }

  __device__ Pack<T, 4> LoadResidual(Quad quad) const {
    return LoadIf<4>(p_.residual && Exists(quad), p_.residual + Offset(quad));
  }

  __device__ static float Total(float value, float (&warp_totals)[S::kWarps]) {
    value = Sum<32>(value);
    if (threadIdx.x % 32 == 0) warp_totals[threadIdx.x / 32] = value;
    Sync();
    return Sum<S::kWarps>(warp_totals[threadIdx.x % S::kWarps]);
  }

  // Each block normalises a lone row for itself, which takes no longer than loading it would.
  __device__ void Normalize() const {
    constexpr int kPacks = kWidestLoneRow / 8 / S::kThreads;
    const auto& norm = p_.norm;
    const auto first = [](int pack) { return static_cast<int>(pack * S::kThreads + threadIdx.x) * 8; };
    const auto load = [&](Pack<T, 8>(&packs)[kPacks], const T* row) {
#pragma unroll
      for (int pack = 0; pack < kPacks; ++pack)
        packs[pack] = LoadIf<8>(row && first(pack) < norm.width, row + first(pack));
    };
    Pack<T, 8> x[kPacks], weight[kPacks], bias[kPacks];
    const auto for_packs = [&](auto visit) {
#pragma unroll
      for (int pack = 0; pack < kPacks; ++pack) {
        if (first(pack) < norm.width) visit(pack);
      }
    };
    const auto mean_of = [&](auto term, float (&warp_totals)[S::kWarps]) {
      float sum = 0;
      for_packs([&](int pack) {
#pragma unroll
        for (int i = 0; i < 8; ++i) sum += term(x[pack][i]);
      });
      return __fdividef(Total(sum, warp_totals), norm.width);
    };
    auto* row = reinterpret_cast<Pack<T, 8>*>(shared_.operands.inputs);
#pragma unroll
    for (int pack = 0; pack < kPacks; ++pack)
      row[first(pack) / 8] = {};  // the last step may reach past its end
    if (!S::kWidens) load(weight, norm.weight), load(bias, norm.bias);
    AwaitPredecessor();
    load(x, norm.row);

    const float mean =
        norm.is_centred ? mean_of([](float value) { return value; }, shared_.warp_totals[0]) : 0;
    const auto square = [=](float value) { return (value - mean) * (value - mean); };
    const float factor = norm.gain * rsqrtf(mean_of(square, shared_.warp_totals[1]) + norm.epsilon);
    for_packs([&](int pack) {
      float values[8];
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        values[i] = (x[pack][i] - mean) * factor;
        if (!S::kWidens) values[i] = values[i] * weight[pack][i] + bias[pack][i];
      }
      Store(reinterpret_cast<T*>(row) + first(pack), values);
    });
    FenceBeforeAsyncAccess();
    Sync();
  }

  __device__ void Multiply(Sums& sums) const {
    auto& [weights, inputs] = shared_.operands;
    // Long products overlap the wait for the next stage. Short ones free their own stage sooner instead.
    constexpr bool kOverlaps = !S::kWidens && S::kRows > 64;
    const int warp = UniformWarp();
    Cursor at, previous;
    Pin(sums);
    __builtin_assume(steps_ > 0);  // a path around the loop would make ptxas serialise the wgmmas
#pragma unroll 1
    for (int step = 0; step < steps_; ++step, previous = at, at.Advance()) {
      shared_.ring.AwaitFull(at);
#pragma unroll
      for (int box = 0; box < S::kInputBoxes; ++box) {
        const uint64_t input = normalizes() ? RowDescriptor(inputs[0][0][0] + InputDepth(step, box))
                                            : Descriptor<128>(inputs[at.stage][box]);
        if constexpr (S::kWidens) {
          uint32_t fragments[4][4];
          Widen(fragments, weights[at.stage][16 * warp], box);
          BeginProducts(fragments);
#pragma unroll
          for (int k = 0; k < 4; ++k) Wgmma<T>(sums, fragments[k], input + 2 * k);
        } else {
          const uint64_t weight = Descriptor<128>(weights[at.stage]);
          BeginProducts();
#pragma unroll
          for (int k = 0; k < 4; ++k) Wgmma<T>(sums, weight + 2 * k, input + 2 * k, true);
        }
        CommitProducts();
        AwaitProducts<kOverlaps>();
      }
      if (threadIdx.x % 32 == 0 && step >= kOverlaps)
        shared_.ring.empty[(kOverlaps ? previous : at).stage].Arrive();
    }
    AwaitProducts(sums);
  }

  // A warp's 16 rows of float8 weights, as deep as one box of the input. The four lanes of a row read the
  // same 16 bytes, and pick their own.
  __device__ static void Widen(uint32_t (&fragments)[4][4], const void* rows, int box) {
    const int row = threadIdx.x % 32 / 4, pair = threadIdx.x % 4;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int k = i / 2, half = i % 2;
      const uint4 bytes =
          static_cast<const uint4*>(rows)[Swizzled<kBoxDepth>(row + 8 * half, 4 * box + k) / 16];
      fragments[k][half] = WidenPair<T>(bytes.x, bytes.y, pair);
      fragments[k][2 + half] = WidenPair<T>(bytes.z, bytes.w, pair);
    }
  }

  // Leaves the sums in shared memory, row by row of the input.
  __device__ void Share(const Sums& sums) const {
    const int slot = threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4, row = threadIdx.x % 4 * 2;
    Sync();  // they overwrite the operands
#pragma unroll
    for (int block = 0; block < S::kRows / 8; ++block) {
      if (8 * block >= rows_) break;
#pragma unroll
      for (int i = 0; i < 4; ++i) shared_.sums[8 * block + row + i % 2][slot + i / 2 * 8] = sums[block][i];
    }
    p_.splits > 1 ? SyncClusterMemory() : Sync();
  }

  // The whole products of four slots, with their scales and biases.
  __device__ void Gather(float (&values)[4], int row, int slot) const {
    const float* own = &shared_.sums[row][slot];
    if (p_.splits == 1) {
      jax_ops::Load(values, own);
    } else {
      float4 parts[kMostSplits];
#pragma unroll
      for (int rank = 0; rank < kMostSplits; ++rank)
        parts[rank] = rank < p_.splits ? LoadRemote(own, rank) : float4{};
#pragma unroll
      for (float4 part : parts)
        values[0] += part.x, values[1] += part.y, values[2] += part.z, values[3] += part.w;
    }
#pragma unroll
    for (int i = 0; i < 4; ++i)
      values[i] = values[i] * (S::kWidens ? shared_.scale[slot + i] : 1) + shared_.bias[slot + i];
  }

  __device__ void Finish(Quad next, Pack<T, 4> next_residual) const {
#pragma unroll 1
    while (Exists(next)) {
      const Quad quad = next;
      const Pack<T, 4> residual = next_residual;
      next.row += next.row_stride;
      next_residual = LoadResidual(next);

      float results[4] = {}, values[4] = {};
      Gather(results, quad.row, quad.column);
      if (p_.gated) Gather(values, quad.row, kHalf + quad.column);
      WithActivation<T>(p_.activation, [&](auto activate) {
#pragma unroll
        for (float& result : results) result = activate(result);
      });
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float out_scale = S::kWidens ? shared_.out_scale[quad.column + i] : 1;
        results[i] = results[i] * (p_.gated ? values[i] : 1) * out_scale + residual[i];
      }

      T* out = p_.out + Offset(quad);
      if (p_.columns % 4 == 0) {
        Store(out, results);
      } else {  // as many a vocabulary is
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          if (column_ + quad.column + i < p_.columns) out[i] = T(results[i]);
        }
      }
    }
  }

  Shared<S>& shared_;
  const Params<T>& p_;
  int row_, rows_, column_;
  int first_step_, steps_;
};

template <class S>
__global__ void __launch_bounds__(S::kThreads + 32, S::kResidents)
    StreamWeights(const __grid_constant__ Params<typename S::T> p) {
  AdmitSuccessor();
  auto& shared = *SharedStorage<Shared<S>>();
  const Block<S> block(shared, p);
  const bool is_loader = UniformWarp() == S::kWarps;
  if (is_loader && ElectOne()) {
    PrefetchMap(p.weight), PrefetchMap(p.input);
    shared.ring.Init(S::kWarps);
    FenceBeforeAsyncAccess();
  }
  __syncthreads();
  if (!is_loader) return block.Compute();
  if (ElectOne()) block.Load();
}

}  // namespace jax_ops::stream
