// How the Hopper GEMM divides its work and its shared memory.
#pragma once

#include "common/hopper.cuh"
#include "gemm/linear.h"

namespace jax_ops {

inline constexpr int kDepth = 64;     // of k, in one stage
inline constexpr int kSlabRows = 64;  // of one wgmma
inline constexpr int kMaxCluster = 4;

enum class Product { kPlain, kGated, kBackward };

// A tile's result leaves in strips, each as wide as a TMA box can be.
template <int kSlabCount, int kStripCount, int kStripWidth, int kStageCount,
          Product kProduct = Product::kPlain>
struct Shape {
  static constexpr int kSlabs = kSlabCount, kStrips = kStripCount, kStripColumns = kStripWidth,
                       kStages = kStageCount;
  static constexpr int kRows = kSlabs * kSlabRows, kColumns = kStrips * kStripColumns;
  // A gated tile multiplies by two parts of the weight, side by side: its columns' gates, then their values.
  // So a gate and its value meet in one thread.
  static constexpr bool kGated = kProduct == Product::kGated;
  static constexpr int kParts = kGated ? 2 : 1, kWeightRows = kParts * kColumns;
  // Backward, the weight lies as [depth, columns]. A stage holds a square of it for each strip.
  static constexpr bool kBackward = kProduct == Product::kBackward;
  static_assert(!kBackward || kStripColumns == kDepth);
  // Two blocks of small tiles fit a multiprocessor, so a chained kernel can load its weights during its
  // predecessor.
  static constexpr bool kIsSmall = kSlabs == 1;
};
using Large = Shape<2, 3, 64, 4>;  // 128 x 192, which divides every width of BERT and MiniLM
using Small = Shape<1, 1, 32, 8>;  // spreads a few rows over all multiprocessors
using LargeGated = Shape<2, 3, 32, 4, Product::kGated>;
using SmallGated = Shape<1, 1, 32, 6, Product::kGated>;
using LargeBackward = Shape<2, 3, 64, 4, Product::kBackward>;

template <class T>
struct Params {
  CUtensorMap input, weight, residual;
  CUtensorMap outs[3];  // the pre-activation's parts if it is wanted, then the result
  const T* bias;
  float* slab_sums;  // optional: the result's column sums, for each slab of rows
  Weights<T> norm_weight, norm_bias;
  float epsilon;
  Activation activation;
  bool has_residual;
  int out_count;
  int rows, columns;                  // of the result
  int steps;                          // along k
  int cluster_rows, cluster_columns;  // in blocks; one of the two is 1
  // Counted in clusters. Tiles from `whole_tiles` on are halves, which shorten a last round that is mostly
  // idle.
  int tiles, whole_tiles, tiles_across;
  int last_tile;  // to count down from, or 0 to count up

  __device__ int cluster() const { return cluster_rows * cluster_columns; }
};

struct Place {
  int row, column, slabs;
};

// Columns run fastest: the input is read once, and the weights stay in L2.
template <class S, class T>
__device__ Place PlaceOf(const Params<T>& p, int tile) {
  const int rank = ClusterRank(), half = max(tile - p.whole_tiles, 0);
  const unsigned whole = abs(p.last_tile - min(tile, p.whole_tiles) - half / 2);
  return {int(whole / p.tiles_across * p.cluster_rows + (rank & (p.cluster_rows - 1))) * S::kRows +
              half % 2 * kSlabRows,
          int(whole % p.tiles_across * p.cluster_columns + (rank & (p.cluster_columns - 1))) * S::kColumns,
          tile < p.whole_tiles ? S::kSlabs : 1};
}

// The residual comes in through a strip, and the result goes out through it. Both warpgroups use it, in turn.
template <class S>
struct Strip {
  alignas(1024) uint16_t values[S::kSlabs][kSlabRows][S::kStripColumns];
  float2 bias[S::kParts][S::kStripColumns / 2];
  float2 norm_weight[S::kStripColumns / 2], norm_bias[S::kStripColumns / 2];
  Barrier ready[2], written;
};

// What each block of a cluster knows of one warp's rows: the {mean, sum of squared deviations} of two rows.
template <class S>
struct Statistics {
  float4 from[kMaxCluster][S::kSlabs][8];
  Barrier arrived;
};

template <class S>
struct Shared {
  struct alignas(1024) {
    uint16_t input[S::kRows][kDepth], weight[S::kWeightRows][kDepth];
  } stages[S::kStages];
  Strip<S> strips[S::kStrips];
  Ring<S::kStages> ring;
  // One set for each warpgroup is enough. A neighbour sends a tile's statistics only once its strips are free
  // of the tile before, which needed this block's statistics of that tile, which came after reading those of
  // the one before.
  Statistics<S> statistics[8];
};

}  // namespace jax_ops
