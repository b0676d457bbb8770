// Scores as the tensor cores hold them, and variant.h applied to a whole fragment at a time.
//
// Four warps hold a tile's 64 own rows. mma and wgmma lay out their accumulators alike, as [columns / 8][4]
// (see common/mma.cuh), so everything here serves both.
#pragma once

#include "attention/kernels.h"
#include "common/cache.cuh"
#include "common/mma.cuh"

namespace jax_ops {

template <int kBlocks>
using Fragment = float[kBlocks][4];

// A fragment rounded to 16 bits, as the left operand of the next product.
template <int kBlocks>
using Factors = uint32_t[kBlocks / 2][4];

// The tile's row for this thread's upper or lower `half`, and the first of its two columns in each block.
__device__ inline int FragmentRow(int half) {
  return threadIdx.x % 128 / 32 * 16 + threadIdx.x % 32 / 4 + 8 * half;
}
__device__ inline int FragmentColumn() { return threadIdx.x % 4 * 2; }

// One of a thread's elements. Once the loops are unrolled, all of this is constant.
struct Element {
  int block, slot;

  __device__ int half() const { return slot / 2; }
  __device__ int column() const { return 8 * block + slot % 2; }  // counted from FragmentColumn
  __device__ int diagonal() const { return column() - 8 * half(); }
  template <class Values>
  __device__ auto& of(Values& fragment) const {
    return fragment[block][slot];
  }
};

template <int kBlocks, class Body>
__device__ __forceinline__ void ForEachElement(Body body) {
#pragma unroll
  for (int i = 0; i < 4 * kBlocks; ++i) body(Element{i / 4, i % 4});
}

// kCount entries of a register array, from a constant place on.
template <int kCount, class Entry, int kAll>
__device__ inline Entry (&Part(Entry (&array)[kAll], int first))
    [kCount] { return reinterpret_cast<Entry(&)[kCount]>(array[first]); }

template <class T, int kBlocks>
__device__ inline void Round(Factors<kBlocks>& factors, const Fragment<kBlocks>& values) {
#pragma unroll
  for (int i = 0; i < 2 * kBlocks; ++i)
    factors[i / 4][i % 4] = PackPair<T>(values[i / 2][i % 2 * 2], values[i / 2][i % 2 * 2 + 1]);
}

// Calls body(drops) with a compile-time flag. The dropout's hash is integer work that can hide between the
// exponentials, but only where no branch parts them.
template <bool kIsPlain, class Body>
__device__ __forceinline__ void DispatchDropout(const Dropout& dropout, Body body) {
  !kIsPlain&& dropout ? body(std::true_type{}) : body(std::false_type{});
}

// Where a fragment lies, in positions among the visited rows.
struct Patch {
  int position;  // of the tile's first own row
  int first;     // of the first column
  int end;       // from here on, nothing was loaded

  // Column minus row, for this thread's elements on diagonal 0.
  __device__ int diagonal() const { return first + FragmentColumn() - position - FragmentRow(0); }

  // Whether some row does not see some of the first `columns`, because they come too late, or too early.
  __device__ bool CrossesEnd(const Window& window, int columns) const {
    return first + columns > min(end, window.End(position));
  }
  __device__ bool CrossesBegin(const Window& window) const {
    return first < window.Begin(position + kTileRows - 1);
  }
};

// Like ForEachElement, but a wide fragment leaves out the runs of 32 columns that lie wholly past the end.
template <int kBlocks, class Body>
__device__ __forceinline__ void ForEachLoadedElement(const Patch& patch, Body body) {
  constexpr int kRun = kBlocks > 8 ? 4 : kBlocks;
#pragma unroll
  for (int block = 0; block < kBlocks; block += kRun) {
    if (block > 0 && patch.first + 8 * block >= patch.end) break;
    ForEachElement<kRun>([&](Element e) { body(Element{block + e.block, e.slot}); });
  }
}

// Hides what lies outside the window or past the end. Only the patches on an edge pay for it.
template <int kBlocks>
__device__ inline void Mask(Fragment<kBlocks>& scores, const Patch& patch, const Window& window) {
  const int origin = patch.first + FragmentColumn();
  const auto position = [&](int half) { return patch.position + FragmentRow(half); };
  if (patch.CrossesEnd(window, 8 * kBlocks)) {
    const int ends[] = {min(patch.end, window.End(position(0))) - origin,
                        min(patch.end, window.End(position(1))) - origin};
    ForEachElement<kBlocks>([&](Element e) {
      if (e.column() >= ends[e.half()]) e.of(scores) = -INFINITY;
    });
  }
  if (patch.CrossesBegin(window)) {
    const int begin = window.Begin(position(0)) - origin;
    ForEachElement<kBlocks>([&](Element e) {
      if (e.diagonal() < begin) e.of(scores) = -INFINITY;
    });
  }
}

// Turns products into scores. These are left in a unit of their own, which the exponent takes up for free: a
// plain score stays the product itself.
template <bool kIsPlain>
class FragmentScoring {
 public:
  FragmentScoring() = default;
  __device__ FragmentScoring(const Variant& variant, int head) : scoring_(variant.scoring(head)) {
    const bool defers_scale = kIsPlain || scoring_.scale >= kLeastDeferredScale;
    unit_ = is_capped() ? scoring_.softcap : defers_scale ? scoring_.scale : 1;
    factor_ = is_capped() ? scoring_.CapArgument(1) : defers_scale ? 1 : scoring_.scale;
    per_unit_ = __fdividef(1, unit_);
    if (has_bias()) first_bias_ = Bias(-scoring_.radius), last_bias_ = Bias(scoring_.radius);
  }

  __device__ const Scoring& scoring() const { return scoring_; }
  __device__ bool has_slope() const { return !kIsPlain && scoring_.slope != 0; }
  __device__ bool has_bias() const { return !kIsPlain && scoring_.relative_bias; }
  __device__ bool is_capped() const { return !kIsPlain && scoring_.softcap > 0; }
  __device__ float to_base2() const { return unit_ * kLog2E; }
  __device__ float Capped(float product) const { return Tanh(product * factor_); }

  // -1 if the whole patch takes the relative bias's first entry, 1 if it takes the last, and otherwise 0.
  template <bool kByKey, int kBlocks>
  __device__ int SharedBiasEnd(const Patch& patch) const {
    constexpr int kSign = kByKey ? -1 : 1;
    const int corner = patch.first - patch.position;
    if (corner + 8 * kBlocks - 1 <= -scoring_.radius) return -kSign;
    return corner - (kTileRows - 1) >= scoring_.radius ? kSign : 0;
  }

  // Returns a term, to base 2, that is still to be added to every score.
  template <bool kByKey, int kBlocks>
  __device__ float Apply(Fragment<kBlocks>& scores, const Patch& patch,
                         Fragment<kBlocks>& cap_derivatives) const {
    if constexpr (kIsPlain) return 0;
    constexpr int kSign = kByKey ? -1 : 1;
    if (is_capped()) {
      ForEachLoadedElement<kBlocks>(patch, [&](Element e) { e.of(scores) = Capped(e.of(scores)); });
      ForEachElement<kBlocks>(
          [&](Element e) { e.of(cap_derivatives) = Scoring::CapDerivative(e.of(scores)); });
    } else if (factor_ != 1) {
      ForEachElement<kBlocks>([&](Element e) { e.of(scores) *= factor_; });
    }
    if (has_slope()) {
      const float slope = scoring_.slope * per_unit_, diagonal = patch.diagonal();
      ForEachElement<kBlocks>([&](Element e) {
        e.of(scores) = Scoring::WithAlibi(e.of(scores), slope, kSign * (diagonal + e.diagonal()));
      });
    }
    if (!has_bias()) return 0;
    if (const int end = SharedBiasEnd<kByKey, kBlocks>(patch))
      return (end < 0 ? first_bias_ : last_bias_) * kLog2E;
    const int diagonal = patch.diagonal();
    ForEachElement<kBlocks>(
        [&](Element e) { e.of(scores) += Bias(kSign * (diagonal + e.diagonal())) * per_unit_; });
    return 0;
  }

 private:
  __device__ float Bias(int ahead) const { return LoadAndKeep(&scoring_.Bias(ahead)); }

  Scoring scoring_;
  float unit_, per_unit_, factor_;
  float first_bias_ = 0, last_bias_ = 0;
};

}  // namespace jax_ops
