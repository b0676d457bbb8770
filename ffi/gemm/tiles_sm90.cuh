// How the Hopper GEMM divides its work and its shared memory.
//
// Depths and TMA's columns count 16-bit words, so a float8 product is laid out like one of half the depth.
#pragma once

#include "common/hopper.cuh"
#include "gemm/linear.h"

namespace jax_ops {

inline constexpr int kDepth = 64;     // of k, in one stage
inline constexpr int kSlabRows = 64;  // of one wgmma
inline constexpr int kMaxCluster = 8;

enum class Product { kPlain, kGated, kNormalized, kBackward };

// A tile's result leaves in strips, each as wide as a TMA box can be.
template <int kSlabCount, int kStripCount, int kStripWidth, int kStageCount, int kSetCount, Product kProduct>
struct Shape {
  static constexpr int kSlabs = kSlabCount, kStrips = kStripCount, kStripColumns = kStripWidth,
                       kStages = kStageCount;
  static constexpr int kRows = kSlabs * kSlabRows, kColumns = kStrips * kStripColumns;
  // A gated tile multiplies by two parts of the weight, side by side: its columns' gates, then their values.
  // So a gate and its value meet in one thread.
  static constexpr bool kGated = kProduct == Product::kGated;
  static constexpr int kParts = kGated ? 2 : 1, kWeightRows = kParts * kColumns;
  static constexpr bool kNormalized = kProduct == Product::kNormalized;
  // Before a norm, one cluster reads a row of the input and of the residual, and no later kernel does.
  static constexpr Eviction kEviction = kNormalized ? Eviction::kFirst : Eviction::kNormal;
  // Backward, the weight lies as [depth, columns]. A stage holds a square of it for each strip.
  static constexpr bool kBackward = kProduct == Product::kBackward;
  static_assert(!kBackward || kStripColumns == kDepth);
  // With two sets of strips, each warpgroup has its own. With one, an epilogue cannot begin before the
  // other's result has left.
  static constexpr int kSets = kSetCount;
  // With few rows the time is latency. So a warp of its own asks for the weights before the predecessor ends,
  // and the smallest blocks fit a multiprocessor twice, to start that early.
  static constexpr bool kWeightsFirst = kStrips < 3;
  static constexpr int kResidents = kStrips == 1 ? 2 : 1;
};

// The larger a tile, the less it loads for each product; the smaller, the further it spreads a few rows.
template <Product kProduct>
using Large = std::conditional_t<kProduct == Product::kGated, Shape<2, 3, 32, 4, 2, kProduct>,
                                 Shape<2, 3, 64, 4, 1, kProduct>>;  // 128 x 192
template <Product kProduct>
using Square = Shape<2, 2, 64, 5, 1, kProduct>;  // 128 x 128, for the widths that 192 divides badly
template <Product kProduct>
using Medium = Shape<1, 2, kProduct == Product::kGated ? 32 : 64, 7, 2, kProduct>;  // 64 x 128
template <Product kProduct>
using Small = Shape<1, 1, 32, kProduct == Product::kGated ? 6 : 8, 1, kProduct>;  // 64 x 32

template <class T>
struct Params {
  CUtensorMap input, weight, residual;
  CUtensorMap outs[3];  // in the order in which the epilogue writes them
  const T* bias;
  const float *scale, *out_scale;
  float* slab_sums;  // optional: the result's column sums, for each slab of rows
  Weights<T> norm_weight, norm_bias;
  float epsilon, gain, inverse_gain;  // the gain is 1 unless the norm writes float8
  Activation activation;
  bool has_residual, is_centred, writes_sum;
  int out_count, float8_out;          // the second is a place in `outs`, or -1
  int rows, columns;                  // of the result
  int steps;                          // along k
  int cluster_rows, cluster_columns;  // in blocks; one of the two is 1
  int input_loaders;                  // the blocks of a cluster that each load a part of the input
  // Counted in clusters. Tiles from `whole_tiles` on are halves, which shorten a last round that is mostly
  // idle.
  int tiles, whole_tiles, tiles_across;
  int panel_across, panel_tiles;  // of each panel but the last, which may be narrower
  int last_tile;                  // to count down from, or 0 to count up

  __device__ bool writes_float8() const { return float8_out >= 0; }
  __device__ int cluster() const { return cluster_rows * cluster_columns; }
};

struct Place {
  int row, column, slabs;
};

// The columns are cut into panels, whose weights stay in L2 while all rows pass. In a panel, columns run
// fastest.
template <class S, class T>
__device__ Place PlaceOf(const Params<T>& p, int tile) {
  const int rank = ClusterRank(), half = max(tile - p.whole_tiles, 0);
  const unsigned whole = abs(p.last_tile - min(tile, p.whole_tiles) - half / 2);
  const unsigned first = whole / p.panel_tiles * p.panel_across, in_panel = whole % p.panel_tiles;
  const unsigned width = min(p.panel_across, p.tiles_across - first);
  const int down = S::kNormalized ? whole : in_panel / width * p.cluster_rows + rank;
  const int across = S::kNormalized ? rank : first + in_panel % width;
  return {down * S::kRows + half % 2 * kSlabRows, across * S::kColumns, tile < p.whole_tiles ? S::kSlabs : 1};
}

// What the epilogue needs for a strip's columns, by pairs.
template <class S>
struct Columns {
  static constexpr int kPairs = S::kStripColumns / 2;
  float2 scale[S::kParts][kPairs], bias[S::kParts][kPairs];
  float2 last_factor[kPairs], last_addend[kPairs];  // the norm's weight and bias, or `out_scale`
};

// One of each for either warpgroup. But a block that normalises keeps its columns from tile to tile.
template <class S>
struct Strip {
  Columns<S> columns[S::kNormalized ? 1 : 2];
  Barrier ready[2], written[2];

  __device__ Columns<S>& columns_of(int side) { return columns[S::kNormalized ? 0 : side]; }
};

// What the other blocks of a cluster know of one warp's rows: the {mean, sum of squared deviations} of two
// rows.
template <class S>
struct Statistics {
  float4 from[S::kNormalized ? kMaxCluster - 1 : 1][S::kSlabs][8];
  Barrier arrived;
};

template <class S>
struct Shared {
  struct alignas(1024) {
    uint16_t input[S::kRows][kDepth], weight[S::kWeightRows][kDepth];
  } stages[S::kStages];
  // The residual comes in through these, and the results go out. Float8 takes the first half of each slab.
  uint16_t values[S::kSets][S::kStrips][S::kSlabs][kSlabRows][S::kStripColumns];
  Strip<S> strips[S::kStrips];
  Ring<S::kStages> ring;
  // For each warp. With one set of strips, a neighbour sends a tile's statistics only once its strips are
  // free of the tile before, which needed this block's statistics of that tile, which came after reading
  // those of the one before. With two sets it can be a round ahead.
  Statistics<S> statistics[S::kSets][8];

  __device__ void InitEpilogue() {
#pragma unroll
    for (int i = 0; i < 2 * S::kStrips; ++i)
      strips[i / 2].ready[i % 2].Init(32), strips[i / 2].written[i % 2].Init(kWarpgroup);
#pragma unroll
    for (int i = 0; i < S::kNormalized * S::kSets * 8; ++i) statistics[i / 8][i % 8].arrived.Init(1);
  }
};

}  // namespace jax_ops
