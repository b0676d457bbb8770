// One warp's 16 queries, as the tensor-core kernels keep them: the running softmax and the result so far.
#pragma once

#include <cfloat>

#include "attention/shared_tile.cuh"

namespace jax_ops {

// Weights are relative to a `top` for each row. That need not be the largest score, only close enough to it
// that no weight overflows T, so it is seldom raised.
template <class T, int kSize, bool kIsPlain>
class OnlineSoftmax {
 public:
  Fragment<kSize / 8> out = {};

  // With `descends`, the steps go from the last keys to the first.
  __device__ explicit OnlineSoftmax(const Attention& op, bool descends = false)
      : op_(op), descends_(descends) {}

  // Comes before the first step. It waits for global memory, so the first product should be under way.
  __device__ void Begin(const Destination& rows) {
    scoring_ = FragmentScoring<kIsPlain>(op_.variant, rows.head);
    if (!kIsPlain && op_.dropout) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int row = Clamp(rows.first_row + FragmentRow(half), 0, op_.layout.query_rows() - 1);
        seeds_[half] = op_.dropout.RowSeed(rows.head, row);
      }
    }
  }

  // Turns products into rounded weights. `out` may be in use meanwhile; Rescale must follow before they are
  // added to it.
  //
  // After the first step, scores are not searched for their maximum until a sum shows that it has risen. What
  // is left is one run of code, in which all else hides between the exponentials. But ALiBi lifts them at
  // each step that nears the queries, so there it pays to search first.
  template <int kBlocks>
  __device__ void Step(Factors<kBlocks>& weights, Fragment<kBlocks>& scores, const Patch& patch,
                       bool is_first) {
    is_stale_ = false;
    if (!is_first && TryCappedStep(weights, scores, patch)) return;
    Fragment<kBlocks> unused;
    const float shift = scoring_.template Apply<false>(scores, patch, unused);
    Mask(scores, patch, op_.variant.window);
    const bool nears =
        descends_ ? patch.first + 8 * kBlocks > patch.position : patch.first < patch.position + kTileRows;
    float2 sums;
    for (bool searches = is_first || (scoring_.has_slope() && nears);; searches = true) {
      if (searches) {
        const float2 largest = Largest(scores, shift);
        if (is_first || __any_sync(~0u, largest.x > top_[0] + kSlack || largest.y > top_[1] + kSlack))
          Raise(largest), is_stale_ = !is_first;
      }
      DispatchDropout<kIsPlain>(op_.dropout,
                                [&](auto drops) { sums = Weigh<drops>(weights, scores, patch, shift); });
      if (searches || !HasRisen(sums)) break;
    }
    Count(sums);
  }

  __device__ void Rescale() {
    if (is_stale_) ForEachElement<kSize / 8>([&](Element e) { e.of(out) *= decay_[e.half()]; });
  }

  __device__ bool descends() const { return descends_; }

  // A query that saw no key has a zero sum and result.
  template <bool kMayBeUnaligned, bool kMayBeFloat8 = false>
  __device__ void Write(const Destination& to, bool is_padding, SharedTile<kTileRows, kSize>& staging) {
    float sums[] = {Sum<4>(total_[0]), Sum<4>(total_[1])}, decays[] = {1, 1};
    if (op_.variant.sinks && !is_padding) {
      const float sink = op_.variant.sink(to.head) * kLog2E;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const float top = fmaxf(top_[half], sink);
        decays[half] = Exp2(top_[half] - top);
        sums[half] = sums[half] * decays[half] + Exp2(sink - top);
        top_[half] = top;
      }
    }
    const float boost = kIsPlain ? 1 : op_.dropout.boost;
    const auto factor = [&](int half) {
      return __fdividef(boost * decays[half], fmaxf(sums[half], 0x1p-100f));
    };
    StoreRows<T, kMayBeUnaligned, kMayBeFloat8>(out, {factor(0), factor(1)}, staging, op_.out, to);
    // A row's first two lanes write a half each.
    if (const int half = threadIdx.x % 4; op_.log_sum_exp && half < 2 && FragmentRow(half) < to.rows) {
      const float log2_sum = (half ? top_[1] : top_[0]) + __log2f(half ? sums[1] : sums[0]);
      op_.log_sum_exp[int64_t{to.first_row + FragmentRow(half)} * op_.heads + to.head] =
          log2_sum * (1 / kLog2E);
    }
  }

 private:
  static constexpr float kSlack = 8, kLargestSum = 0x1p15f;

  __device__ static bool HasRisen(float2 sums) {
    return __any_sync(~0u, fmaxf(sums.x, sums.y) > kLargestSum);
  }
  __device__ void Count(float2 sums) { total_[0] += sums.x, total_[1] += sums.y; }

  // A softcap doubles the work of the unit that exponentiates. Where nothing else changes or hides a score,
  // the tanh joins the same run of code. Returns false, with the products intact, if that is not so or not
  // enough.
  template <int kBlocks>
  __device__ bool TryCappedStep(Factors<kBlocks>& weights, const Fragment<kBlocks>& products,
                                const Patch& patch) {
    const Window& window = op_.variant.window;
    if (!scoring_.is_capped() || scoring_.has_slope() || scoring_.has_bias() || op_.dropout) return false;
    if (patch.CrossesEnd(window, 8 * kBlocks) || patch.CrossesBegin(window)) return false;
    Fragment<kBlocks> scores;
    ForEachElement<kBlocks>([&](Element e) { e.of(scores) = scoring_.Capped(e.of(products)); });
    const float2 sums = Weigh<false>(weights, scores, patch, 0);
    if (HasRisen(sums)) return false;
    Count(sums);
    return true;
  }

  // Of this thread's scores in each row, to base 2.
  template <int kBlocks>
  __device__ float2 Largest(const Fragment<kBlocks>& scores, float shift) const {
    float largest[4] = {};
    ForEachElement<kBlocks>(
        [&](Element e) { largest[e.slot] = e.block ? fmaxf(largest[e.slot], e.of(scores)) : e.of(scores); });
    return {fmaf(fmaxf(largest[0], largest[1]), scoring_.to_base2(), shift),
            fmaf(fmaxf(largest[2], largest[3]), scoring_.to_base2(), shift)};
  }

  __device__ void Raise(float2 largest) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float top = fmaxf(top_[half], Max<4>(half ? largest.y : largest.x));
      decay_[half] = Exp2(top_[half] - top);
      top_[half] = top;
      total_[half] *= decay_[half];
    }
  }

  // Returns this thread's sums of the weights before dropout.
  template <bool kDrops, int kBlocks>
  __device__ float2 Weigh(Factors<kBlocks>& rounded, const Fragment<kBlocks>& scores, const Patch& patch,
                          float shift) const {
    int first_key = patch.first + FragmentColumn();
    if (kDrops) asm volatile("" : "+r"(first_key));  // or the hash would be lifted out of Step's loop
    Fragment<kBlocks> weights;
    float sums[2] = {};
    ForEachElement<kBlocks>([&](Element e) {
      const float offset = kIsPlain ? -top_[e.half()] : shift - top_[e.half()];
      const float weight = Exp2(fmaf(e.of(scores), scoring_.to_base2(), offset));
      sums[e.half()] = e.column() == 0 ? weight : sums[e.half()] + weight;
      e.of(weights) = !kDrops || op_.dropout.Keeps(seeds_[e.half()], first_key + e.column()) ? weight : 0;
    });
    Round<T>(rounded, weights);
    return {sums[0], sums[1]};
  }

  const Attention& op_;
  bool descends_;
  FragmentScoring<kIsPlain> scoring_;
  uint32_t seeds_[2];
  float top_[2] = {-FLT_MAX, -FLT_MAX};  // to base 2; finite, so that -inf stays -inf
  float total_[2] = {};                  // this thread's share of the denominator
  float decay_[2];                       // what `out` must be multiplied by, if it is stale
  bool is_stale_;
};

}  // namespace jax_ops
