// From the products q . k and d_out . v to dS, on tensor-core fragments, for each of the two passes:
//
//              own        visited    sums
//   by query   Q, d_out   K, V       d_q += dS K
//   by key     K, V       Q, d_out   d_k += dS^T Q,  d_v += P^T d_out
//
// Products come out as [own, visited], which is how the sums take them as an operand.
#pragma once

#include "attention/shared_tile.cuh"

namespace jax_ops {

// The states of the queries that a step by key visits. Logarithms are to base 2.
template <int kRows>
struct alignas(16) VisitedStates {
  float planes[AttentionBackward::kStatePlanes][kRows];

  // Called by kThreads threads, of which this is number `thread`. Rows from `rows` on become zeros.
  template <int kThreads>
  __device__ void CopyAsync(const AttentionBackward& op, int head, int first_row, int rows, int thread) {
#pragma unroll
    for (int plane = 0; plane < op.kStatePlanes; ++plane) {
      if (plane == op.kSeed && !op.dropout) break;
      const float* source = op.state_plane(plane, head) + first_row;
#pragma unroll
      for (int first = 0; first < kRows; first += kThreads) {
        const int row = first + thread;
        if (kRows % kThreads == 0 || row < kRows)
          CopyWordAsync(SharedAddress(&planes[plane][row]), source + row, row < rows);
      }
    }
  }

  __device__ float operator()(int plane, int first_column, Element e) const {
    const auto pair =
        *reinterpret_cast<const float2*>(&planes[plane][first_column + 8 * e.block + FragmentColumn()]);
    return e.slot % 2 ? pair.y : pair.x;
  }
};

// Calls emit(diagonal, sum) once, in some lane, for each diagonal of a warp's 16 rows. Diagonal 0 starts in
// the corner. Lanes may also emit zeros for diagonals that do not exist.
//
// Rows r and r + 8 of a diagonal are in one thread. Its other rows are in the seven lanes of other r that
// hold the same diagonal modulo 8. At each exchange among those, a lane keeps half of its sums and sends the
// rest.
template <int kBlocks, class Emit>
__device__ inline void SumDiagonals(const Fragment<kBlocks>& values, Emit emit) {
  constexpr int kSums = kBlocks + 2;
  const int row = threadIdx.x % 32 / 4;
  float sums[2][CeilDiv(kSums, 8) * 8] = {};  // [parity][i] is for diagonal 8 * (i - 2) + residues[parity]
  int residues[2];
#pragma unroll
  for (int parity = 0; parity < 2; ++parity) {
    const bool odd = (parity + row) % 2;
    const int diagonal = FragmentColumn() + odd - row, residue = residues[parity] = diagonal & 7;
    const auto value = [&](int block, int half) {
      if (block < 0 || block >= kBlocks) return 0.f;
      return odd ? values[block][2 * half + 1] : values[block][2 * half];
    };
    const auto both_rows = [&](int block) { return value(block, 0) + value(block + 1, 1); };
    auto& sum = sums[parity];
#pragma unroll
    for (int i = 0; i < kSums; ++i) sum[i] = diagonal < 0 ? both_rows(i - 1) : both_rows(i - 2);
#pragma unroll
    for (int bit = 1; bit < 8; bit *= 2) {
      const int partner = 4 * (row ^ bit) + (residue + (row ^ bit)) % 8 / 2;
#pragma unroll
      for (int i = 0; i < kSums; i += 2 * bit) {
        const float kept = row & bit ? sum[i + bit] : sum[i], sent = row & bit ? sum[i] : sum[i + bit];
        sum[i] = kept + __shfl_sync(~0u, sent, partner);
      }
    }
  }
#pragma unroll
  for (int i = 0; i < kSums; i += 8) {
#pragma unroll
    for (int parity = 0; parity < 2; ++parity) emit(8 * (i + row - 2) + residues[parity], sums[parity][i]);
  }
}

// delta comes from the rounded `out`, so a row of dS sums to a small remainder instead of zero. Where few
// keys have all the weight, that would be the largest error. The remainder is known in the last step, so that
// step and the whole pass by key use the exact delta.
template <int kBlocks, bool kIsPlain>
class GradientsByQuery {
 public:
  // Where several blocks or warpgroups share the rows, one of them `records`.
  __device__ GradientsByQuery(const AttentionBackward& op, const Destination& rows, bool records)
      : op_(op), scoring_(op.variant, rows.head), head_(rows.head), records_(records) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (FragmentRow(half) < rows.rows)
        forward_[half] = op.Forward(rows.head, rows.first_row + FragmentRow(half));
    }
  }

  // `products` are d_out . out. The constructor's loads have had the time that those took.
  __device__ void Begin(const Destination& rows, float2 products) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = Clamp(rows.first_row + FragmentRow(half), 0, op_.layout.query_rows() - 1);
      states_[half] = op_.State(head_, row, half ? products.y : products.x, forward_[half]);
      states_[half].log_sum_exp *= kLog2E;
    }
  }

  // From the products q . k in `probabilities` and d_out . v in `d_scores`, which are both used up.
  // accumulate() is called once dS is rounded, so that its product can run while the bias's gradient is
  // summed.
  template <class T, class Accumulate>
  __device__ void Step(Factors<kBlocks>& rounded_d_scores, Fragment<kBlocks>& probabilities,
                       Fragment<kBlocks>& d_scores, const Patch& patch, bool is_last, Accumulate accumulate) {
    Fragment<kBlocks> cap_derivatives;
    const float shift = scoring_.template Apply<false>(probabilities, patch, cap_derivatives);
    Mask(probabilities, patch, op_.variant.window);
    DispatchDropout<kIsPlain>(op_.dropout, [&](auto drops) {
      const int first_key = patch.first + FragmentColumn();
      ForEachElement<kBlocks>([&](Element e) {
        const QueryState& state = states_[e.half()];
        const float offset = kIsPlain ? -state.log_sum_exp : shift - state.log_sum_exp;
        e.of(probabilities) = Exp2(fmaf(e.of(probabilities), scoring_.to_base2(), offset));
        const float kept = !drops                                                  ? 1
                           : op_.dropout.Keeps(state.seed, first_key + e.column()) ? op_.dropout.boost
                                                                                   : 0;
        e.of(d_scores) = e.of(probabilities) * (e.of(d_scores) * kept - state.delta);
        d_score_sums_[e.half()] += e.of(d_scores);
      });
    });
    if (!kIsPlain && op_.variant.slopes) {
      const float diagonal = patch.diagonal();
      ForEachElement<kBlocks>([&](Element e) {
        slope_terms_[e.half()].Add(e.of(probabilities), e.of(d_scores), diagonal + e.diagonal());
      });
    }
    if (is_last) {
      const float remainders[] = {Remainder(0), Remainder(1)};
      ForEachElement<kBlocks>(
          [&](Element e) { e.of(d_scores) -= remainders[e.half()] * e.of(probabilities); });
    }
    if (scoring_.is_capped()) {
      Fragment<kBlocks> d_products;
      ForEachElement<kBlocks>([&](Element e) { e.of(d_products) = e.of(d_scores) * e.of(cap_derivatives); });
      Round<T>(rounded_d_scores, d_products);
    } else {
      Round<T>(rounded_d_scores, d_scores);
    }
    accumulate();
    if (scoring_.has_bias() && records_) AddToBias(d_scores, patch);
  }

  // Leaves the states for the pass by key, and adds the rest of the tables' gradients.
  __device__ void Finish(const Destination& rows) {
    if (!records_) return;
    float d_slope = 0, d_sink = 0;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float remainder = Remainder(half);
      QueryState& state = states_[half];
      state.delta += remainder;
      d_slope += slope_terms_[half].value(remainder);
      if (threadIdx.x % 4 > 0 || FragmentRow(half) >= rows.rows) continue;
      d_sink += state.d_sink();
      op_.SaveState(head_, rows.first_row + FragmentRow(half), state);
    }
    const auto add = [](ExactSum& to, float term) {
      term = Sum<32>(term);
      if (threadIdx.x % 32 == 0) to.Add(term);
    };
    if (op_.variant.sinks) add(op_.d_tables.sink(head_), d_sink);
    if (!kIsPlain && op_.variant.slopes) add(op_.d_tables.slope(head_), d_slope);
    if (scoring_.has_bias()) {
      add(op_.d_tables.bias(head_, -op_.variant.radius), d_first_bias_);
      add(op_.d_tables.bias(head_, op_.variant.radius), d_last_bias_);
    }
  }

 private:
  __device__ float Remainder(int half) const { return states_[half].Remainder(Sum<4>(d_score_sums_[half])); }

  __device__ void AddToBias(const Fragment<kBlocks>& d_scores, const Patch& patch) {
    const int radius = op_.variant.radius;
    // The table's two ends take most of a long sequence, so they are summed in registers.
    const auto add = [&](int ahead, float term) {
      const int entry = scoring_.scoring().Clipped(ahead);
      const bool is_first = entry == -radius, is_last = !is_first && entry == radius;
      d_first_bias_ += is_first ? term : 0;
      d_last_bias_ += is_last ? term : 0;
      op_.d_tables.bias(head_, entry).Add(is_first || is_last ? 0 : term);
    };
    if (const int end = scoring_.template SharedBiasEnd<false, kBlocks>(patch)) {
      float sums[4] = {};
      ForEachElement<kBlocks>([&](Element e) { sums[e.slot] += e.of(d_scores); });
      (end < 0 ? d_first_bias_ : d_last_bias_) += sums[0] + sums[1] + sums[2] + sums[3];
    } else {
      const int corner = __shfl_sync(~0u, patch.diagonal(), 0);
      SumDiagonals(d_scores, [&](int diagonal, float sum) { add(corner + diagonal, sum); });
    }
  }

  const AttentionBackward& op_;
  FragmentScoring<kIsPlain> scoring_;
  int head_;
  bool records_;
  ForwardState forward_[2];
  QueryState states_[2];
  float d_score_sums_[2] = {};  // this thread's share, as are the next three
  SlopeTerm slope_terms_[2];
  float d_first_bias_ = 0, d_last_bias_ = 0;
};

// For the queries of one head, kRows to a step. The weights are not yet multiplied by the dropout's boost.
template <int kRows, bool kIsPlain>
class GradientsByKey {
  using States = VisitedStates<kRows>;

 public:
  // `first_key` is the place of the tile's first row in its sequence.
  __device__ GradientsByKey(const AttentionBackward& op, int head, int first_key)
      : op_(op), scoring_(op.variant, head), first_key_(first_key) {}

  // From the products k . q and v . d_out, which are both used up. A long step goes in halves, so that the
  // first one's accumulate(weights, d_scores, first row) can run while the second is formed.
  template <class T, class Accumulate>
  __device__ void Step(Factors<kRows / 8>& rounded_weights, Factors<kRows / 8>& rounded_d_scores,
                       Fragment<kRows / 8>& weights, Fragment<kRows / 8>& d_scores, const Patch& patch,
                       const States& states, Accumulate accumulate) const {
    constexpr int kPart = kRows > 32 ? kRows / 16 : kRows / 8;
#pragma unroll
    for (int block = 0; block < kRows / 8; block += kPart) {
      Differentiate(Part<kPart>(weights, block), Part<kPart>(d_scores, block), patch, states, 8 * block);
      Round<T>(Part<kPart / 2>(rounded_weights, block / 2), Part<kPart>(weights, block));
      Round<T>(Part<kPart / 2>(rounded_d_scores, block / 2), Part<kPart>(d_scores, block));
      accumulate(Part<kPart / 2>(rounded_weights, block / 2), Part<kPart / 2>(rounded_d_scores, block / 2),
                 8 * block);
    }
  }

 private:
  // For the step's columns from `column` on.
  template <int kBlocks>
  __device__ void Differentiate(Fragment<kBlocks>& weights, Fragment<kBlocks>& d_scores, Patch patch,
                                const States& states, int column) const {
    patch.first += column;
    Fragment<kBlocks> cap_derivatives;
    const float shift = scoring_.template Apply<true>(weights, patch, cap_derivatives);
    Mask(weights, patch, op_.variant.window.Mirrored());
    DispatchDropout<kIsPlain>(op_.dropout, [&](auto drops) {
      ForEachElement<kBlocks>([&](Element e) {
        const float log_sum_exp = states(op_.kLogSumExp, column, e), delta = states(op_.kDelta, column, e);
        const float offset = kIsPlain ? -log_sum_exp : shift - log_sum_exp;
        const float probability = e.of(weights) = Exp2(fmaf(e.of(weights), scoring_.to_base2(), offset));
        if constexpr (drops) {
          const uint32_t seed = __float_as_uint(states(op_.kSeed, column, e));
          if (!op_.dropout.Keeps(seed, first_key_ + FragmentRow(e.half()))) e.of(weights) = 0;
          e.of(d_scores) = e.of(weights) * e.of(d_scores) * op_.dropout.boost - probability * delta;
        } else {
          e.of(d_scores) = probability * (e.of(d_scores) - delta);
        }
      });
    });
    if (scoring_.is_capped())
      ForEachElement<kBlocks>([&](Element e) { e.of(d_scores) *= e.of(cap_derivatives); });
  }

  const AttentionBackward& op_;
  FragmentScoring<kIsPlain> scoring_;
  int first_key_;
};

}  // namespace jax_ops
