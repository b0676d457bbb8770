// Chooses the Hopper GEMM's tile for a problem, and launches it.
#pragma once

#include <array>
#include <bit>

#include "gemm/forced_tile.h"
#include "gemm/kernel_sm90.cuh"

namespace jax_ops {

// jax_ops/ops/linear/limits.py keeps other problems away.
inline void RequireSupport(const Cuda& cuda, const Linear& op) {
  Require(cuda.capability == 90, "this program was compiled for a Hopper GPU");
  Require(op.result().bytes(-1) % 16 == 0 && op.input.bytes(-1) % 16 == 0 && op.input.size(0, -1) < 1 << 30,
          "the kernel does not take this shape");
}

// A problem in tiles of the shape S.
template <class S, class In, class T>
class Tiling {
 public:
  Tiling(const Cuda& cuda, const Linear& op)
      : cuda_(cuda),
        op_(op),
        rows_(op.result().size(0, -1)),
        columns_(op.result().dim(-1)),
        depth_(op.input.bytes(-1) / 2),
        cluster_rows_(!S::kNormalized && S::kStrips > 1 && rows_ > S::kRows ? 2 : 1),
        cluster_columns_(S::kNormalized ? CeilDiv(columns_, S::kColumns) : 1),
        tiles_across_(CeilDiv(columns_, S::kColumns * cluster_columns_)),
        tiles_(CeilDiv(rows_, S::kRows * cluster_rows_) * tiles_across_),
        clusters_(cluster_columns_ > kMaxCluster ? 0
                                                 : ResidentClusters(cuda, HopperLinear<S, In, T>, grid(1))) {}

  // An estimate, only to compare shapes. It is fitted to 120 encoders' layers on an H100 and on an H200.
  float Cycles() const {
    constexpr float kSums = S::kRows * S::kWeightRows;
    constexpr float kDeviceBytes = 8000;  // that the L2 cache delivers in a cycle
    constexpr float kStep = 140;          // beside the products
    // With one set of strips, a normalised tile cannot follow the last one sooner.
    constexpr float kLeastRound = S::kNormalized && S::kSets == 1 ? 0.5f * kSums : 0;
    // Fetching the code, and the last epilogue, which nothing hides.
    constexpr float kOnce = kSums * (S::kNormalized ? 0.4f : 0.034f) + (S::kSlabs > 1 ? 3100 : 0);
    if (clusters_ == 0) return INFINITY;
    const float bytes = 2 * kDepth * (float{S::kRows} / cluster_columns_ + S::kWeightRows / cluster_rows_);
    const int busy = std::min(tiles_, clusters_ / S::kResidents) * grid(1).cluster;
    const float step = std::max(kSums / 32 + kStep, bytes * busy / kDeviceBytes);
    const float rounds = CeilDiv(tiles_, clusters_ / S::kResidents) - (halved() > 0) / 3.f;
    return rounds * std::max(CeilDiv(depth_, kDepth) * step, kLeastRound) + kOnce;
  }

  void Launch(float* slab_sums = nullptr) const {
    Require(clusters_ > 0, "a normalised row must fit a cluster");
    const int input_loaders = std::bit_floor<unsigned>(cluster_columns_);
    const int weight_box = S::kGated ? S::kColumns : (S::kBackward ? kDepth : S::kColumns) / cluster_rows_;
    const int64_t weight_row = op_.weight.bytes(-1) / 2;
    const float gain = op_.narrow ? Float8Gain(columns_) : 1;
    Params<T> p{
        .input = TensorMap(op_.input.data, {{depth_, 1, kDepth}, {rows_, depth_, S::kRows / input_loaders}}),
        .weight = TensorMap(op_.weight.data,
                            {{weight_row, 1, kDepth}, {op_.weight.dim(0), weight_row, weight_box}}),
        .residual = op_.residual ? StripsOf(op_.residual) : CUtensorMap{},
        .bias = op_.bias.as<T>(),
        .scale = op_.scale.as<float>(),
        .out_scale = op_.out_scale.as<float>(),
        .slab_sums = slab_sums,
        .norm_weight = Weights<T>(op_.norm_weight),
        .norm_bias = Weights<T>(op_.norm_bias),
        .epsilon = op_.epsilon,
        .gain = gain,
        .inverse_gain = 1 / gain,
        .activation = op_.activation,
        .has_residual = static_cast<bool>(op_.residual),
        .is_centred = op_.norm_kind == NormKind::kLayer,
        .writes_sum = static_cast<bool>(op_.sum),
        .float8_out = -1,
        .rows = static_cast<int>(rows_),
        .columns = static_cast<int>(columns_),
        .steps = static_cast<int>(CeilDiv(depth_, kDepth)),
        .cluster_rows = cluster_rows_,
        .cluster_columns = cluster_columns_,
        .input_loaders = input_loaders,
        .tiles = tiles_ + halved(),
        .whole_tiles = tiles_ - halved(),
        .tiles_across = tiles_across_,
        .panel_across = panel_across(),
        .panel_tiles = tiles_ / tiles_across_ * panel_across(),
        // Layers with and without a residual take turns, so each starts on the rows that are still in L2.
        .last_tile = op_.residual ? 0 : tiles_ - 1};
    for (int part = 0; op_.pre_activation && part < S::kParts; ++part)
      p.outs[p.out_count++] = StripsOf(op_.pre_activation, part);
    for (const Tensor& out : {op_.sum, op_.narrow, op_.out}) {
      if (out.type == Type::kFloat8) p.float8_out = p.out_count;
      if (out) p.outs[p.out_count++] = StripsOf(out);
    }
    jax_ops::Launch(cuda_, HopperLinear<S, In, T>, grid(std::min(p.tiles, clusters_)), p);
  }

 private:
  Grid grid(int clusters) const {
    static_assert(S::kResidents * (sizeof(Shared<S>) + 1024) <= 228 << 10);
    const int cluster = cluster_rows_ * cluster_columns_;
    return {clusters * cluster, 3 * kWarpgroup, sizeof(Shared<S>), cluster};
  }

  int panel_across() const {
    constexpr int kCachedBytes = 16 << 20, kWidestPanel = 16;
    const int panels = op_.weight.bytes() <= kCachedBytes ? 1 : CeilDiv(tiles_across_, kWidestPanel);
    return CeilDiv(tiles_across_, panels);
  }

  int halved() const { return S::kSlabs > 1 && tiles_ % clusters_ <= clusters_ / 2 ? tiles_ % clusters_ : 0; }

  CUtensorMap StripsOf(const Tensor& tensor, int part = 0) const {
    const int64_t words = columns_ * tensor.element_bytes / 2;
    return TensorMap(
        static_cast<uint16_t*>(tensor.data) + part * words,
        {{words, 1, S::kStripColumns * tensor.element_bytes / 2}, {rows_, tensor.bytes(-1) / 2, kSlabRows}});
  }

  const Cuda& cuda_;
  const Linear& op_;
  int64_t rows_, columns_, depth_;
  int cluster_rows_, cluster_columns_, tiles_across_, tiles_;
  int clusters_;  // that run at once
};

template <class... Tilings>
void LaunchFastest(const Tilings&... tilings) {
  std::array cycles{tilings.Cycles()...};
  if (const size_t forced = forced_tile; forced < cycles.size() && cycles[forced] < INFINITY)
    cycles[forced] = 0;
  int skipped = std::ranges::min_element(cycles) - cycles.begin();
  ((skipped-- == 0 ? tilings.Launch() : void()), ...);
}

template <class In, class T>
void LaunchLinear(const Cuda& cuda, const Linear& op) {
  const auto among = [&]<class... Shapes> { LaunchFastest(Tiling<Shapes, In, T>(cuda, op)...); };
  using enum Product;
  if (op.has_norm()) {
    among.template operator()<Large<kNormalized>, Square<kNormalized>, Medium<kNormalized>>();
  } else if (op.gated) {
    among.template operator()<Large<kGated>, Medium<kGated>, Small<kGated>>();
  } else {
    among.template operator()<Large<kPlain>, Square<kPlain>, Medium<kPlain>, Small<kPlain>>();
  }
}

// In a file of its own, to compile beside the others.
void LaunchInFloat8(const Cuda& cuda, const Linear& op);

}  // namespace jax_ops
