// From the products q . k and d_out . v to dS, on tensor-core fragments, for each of the two passes:
//
//              own        visited    sums
//   by query   Q, d_out   K, V       d_q += dS K
//   by key     K, V       Q, d_out   d_k += dS^T Q,  d_v += P^T d_out
//
// Products come out as [own, visited], which is how the sums take them as an operand. Both classes have:
//   Draw(...)                                    the dropout mask
//   Weigh(scores, patch)                         the products q . k become probabilities
//   Differentiate(scores, d_weights, patch...)   those become the weights, and d_out . v becomes dS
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
        if (kRows % kThreads == 0 || row < kRows) CopyWordAsync(SharedAddress(&planes[plane][row]), source + row, row < rows);
      }
    }
  }

  __device__ float operator()(int plane, int first_column, Element e) const {
    const auto pair = *reinterpret_cast<const float2*>(&planes[plane][first_column + 8 * e.block + FragmentColumn()]);
    return e.slot % 2 ? pair.y : pair.x;
  }
};

// Calls emit(diagonal, sum) once, in some lane, for each diagonal of a warp's 16 rows. Diagonal 0 starts in
// the corner. Lanes may also emit zeros for diagonals that do not exist.
//
// Rows r and r + 8 of a diagonal are in one thread. Its other rows are in the seven lanes of other r that hold
// the same diagonal modulo 8.
template <int kBlocks, class Emit>
__device__ inline void SumDiagonals(const Fragment<kBlocks>& values, Emit emit) {
  const int row = threadIdx.x % 32 / 4;
#pragma unroll
  for (int parity = 0; parity < 2; ++parity) {
    const bool odd = (parity + row) % 2;
    const int diagonal = FragmentColumn() + odd - row, residue = diagonal & 7;
    const auto value = [&](int block, int half) {
      if (block < 0 || block >= kBlocks) return 0.f;
      return odd ? values[block][2 * half + 1] : values[block][2 * half];
    };
    const auto both_rows = [&](int block) { return value(block, 0) + value(block + 1, 1); };
    float own = 0;
#pragma unroll
    for (int i = 0; i < kBlocks + 2; ++i) {  // for diagonal 8 * (i - 2) + residue
      float sum = diagonal < 0 ? both_rows(i - 1) : both_rows(i - 2);
#pragma unroll
      for (int bit = 1; bit < 8; bit *= 2)
        sum += __shfl_sync(~0u, sum, 4 * (row ^ bit) + (residue + (row ^ bit)) % 8 / 2);
      if (i % 8 == row) own = sum;
      if (i % 8 == 7 || i == kBlocks + 1) emit(8 * (i / 8 * 8 + row - 2) + residue, own), own = 0;
    }
  }
}

// delta comes from the rounded `out`, so a row of dS sums to a small remainder instead of zero. Where few keys
// have all the weight, that would be the largest error. The remainder is known in the last step, so that step
// and the whole pass by key use the exact delta.
template <int kBlocks, bool kIsPlain>
class GradientsByQuery {
 public:
  // `products` are d_out . out. Where several blocks or warpgroups share the rows, one of them `records`.
  __device__ GradientsByQuery(const AttentionBackward& op, const Destination& rows, float2 products, bool records)
      : op_(op), scoring_(op.variant, rows.head), head_(rows.head), records_(records) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = FragmentRow(half);
      states_[half] = row < rows.rows ? op.State(rows.head, rows.first_row + row, half ? products.y : products.x)
                                      : QueryState{.log_sum_exp = INFINITY};
      states_[half].log_sum_exp *= kLog2E;
    }
  }

  __device__ Survivors<kBlocks> Draw(const Patch& patch) const {
    Survivors<kBlocks> survivors;
    if (kIsPlain || !op_.dropout) return survivors;
    const int first_key = patch.first + FragmentColumn();
    survivors.Draw([&](Element e) { return op_.dropout.Keeps(states_[e.half()].seed, first_key + e.column()); });
    return survivors;
  }

  __device__ void Weigh(Fragment<kBlocks>& scores, const Patch& patch) {
    scoring_.template Apply<false>(scores, patch, cap_derivatives_);
    Mask(scores, patch, op_.variant.window);
    ForEachElement<kBlocks>([&](Element e) {
      e.of(scores) = Exp2(fmaf(e.of(scores), scoring_.to_base2(), -states_[e.half()].log_sum_exp));
    });
  }

  __device__ void Differentiate(const Fragment<kBlocks>& probabilities, Fragment<kBlocks>& d_scores,
                                const Patch& patch, const Survivors<kBlocks>& survivors, bool is_last) {
    if (!kIsPlain && op_.dropout) {
      ForEachElement<kBlocks>([&](Element e) { e.of(d_scores) = survivors[e] ? e.of(d_scores) * op_.dropout.boost : 0; });
    }
    ForEachElement<kBlocks>([&](Element e) {
      e.of(d_scores) = e.of(probabilities) * (e.of(d_scores) - states_[e.half()].delta);
      d_score_sums_[e.half()] += e.of(d_scores);
    });
    if (!kIsPlain && op_.variant.slopes) {
      const float diagonal = patch.diagonal();
      ForEachElement<kBlocks>([&](Element e) {
        slope_terms_[e.half()].Add(e.of(probabilities), e.of(d_scores), diagonal + e.diagonal());
      });
    }
    if (is_last) {
      const float remainders[] = {Remainder(0), Remainder(1)};
      ForEachElement<kBlocks>([&](Element e) { e.of(d_scores) -= remainders[e.half()] * e.of(probabilities); });
    }
    if (!kIsPlain && op_.variant.relative_bias && records_) AddToBias(d_scores, patch);
    if (scoring_.is_capped()) ForEachElement<kBlocks>([&](Element e) { e.of(d_scores) *= e.of(cap_derivatives_); });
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
    if (!kIsPlain && op_.variant.relative_bias) {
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
      if (entry == -radius) {
        d_first_bias_ += term;
      } else if (entry == radius) {
        d_last_bias_ += term;
      } else {
        op_.d_tables.bias(head_, entry).Add(term);
      }
    };
    if (SharesBias<kBlocks>(scoring_.scoring(), patch, 1)) {
      float sum = 0;
      ForEachElement<kBlocks>([&](Element e) { sum += e.of(d_scores); });
      add(patch.diagonal(), sum);
    } else {
      const int corner = __shfl_sync(~0u, patch.diagonal(), 0);
      SumDiagonals(d_scores, [&](int diagonal, float sum) { add(corner + diagonal, sum); });
    }
  }

  const AttentionBackward& op_;
  FragmentScoring<kIsPlain> scoring_;
  int head_;
  bool records_;
  QueryState states_[2];
  float d_score_sums_[2] = {};  // this thread's share, as are the next three
  SlopeTerm slope_terms_[2];
  float d_first_bias_ = 0, d_last_bias_ = 0;
  Fragment<kBlocks> cap_derivatives_;
};

// For the queries of one head, kRows to a step. The weights are not yet multiplied by the dropout's boost.
template <int kRows, bool kIsPlain>
class GradientsByKey {
  using States = VisitedStates<kRows>;

 public:
  // `first_key` is the place of the tile's first row in its sequence.
  __device__ GradientsByKey(const AttentionBackward& op, int head, int first_key)
      : op_(op), scoring_(op.variant, head), first_key_(first_key) {}

  __device__ Survivors<kRows / 8> Draw(const States& states) const {
    Survivors<kRows / 8> survivors;
    if (kIsPlain || !op_.dropout) return survivors;
    survivors.Draw([&](Element e) {
      return op_.dropout.Keeps(__float_as_uint(states(op_.kSeed, 0, e)), first_key_ + FragmentRow(e.half()));
    });
    return survivors;
  }

  // Both may take a part of the step's columns, from `column` on.
  template <int kBlocks>
  __device__ void Weigh(Fragment<kBlocks>& scores, Patch patch, const States& states, int column,
                        Fragment<kBlocks>& cap_derivatives) const {
    patch.first += column;
    scoring_.template Apply<true>(scores, patch, cap_derivatives);
    Mask(scores, patch, op_.variant.window.Mirrored());
    ForEachElement<kBlocks>([&](Element e) {
      e.of(scores) = Exp2(fmaf(e.of(scores), scoring_.to_base2(), -states(op_.kLogSumExp, column, e)));
    });
  }

  template <int kBlocks>
  __device__ void Differentiate(Fragment<kBlocks>& weights, Fragment<kBlocks>& d_scores, const States& states,
                                int column, const Survivors<kRows / 8>& survivors, const Fragment<kBlocks>& cap_derivatives) const {
    if (!kIsPlain && op_.dropout) {
      ForEachElement<kBlocks>([&](Element e) {
        const float probability = e.of(weights);
        e.of(weights) = survivors[{column / 8 + e.block, e.slot}] ? probability : 0;
        e.of(d_scores) =
            e.of(weights) * e.of(d_scores) * op_.dropout.boost - probability * states(op_.kDelta, column, e);
      });
    } else {
      ForEachElement<kBlocks>(
          [&](Element e) { e.of(d_scores) = e.of(weights) * (e.of(d_scores) - states(op_.kDelta, column, e)); });
    }
    if (scoring_.is_capped()) ForEachElement<kBlocks>([&](Element e) { e.of(d_scores) *= e.of(cap_derivatives); });
  }

  // Both of those and the rounding, in parts that are small enough for the registers that the sums leave.
  template <class T>
  __device__ void Step(Factors<kRows / 8>& weights, Factors<kRows / 8>& d_scores, Fragment<kRows / 8>& products,
                       Fragment<kRows / 8>& d_weights, const Patch& patch, const States& states, const Survivors<kRows / 8>& survivors) const {
    constexpr int kPart = kRows < 32 ? kRows / 8 : 4;
#pragma unroll
    for (int block = 0; block < kRows / 8; block += kPart) {
      Fragment<kPart> cap_derivatives;
      Weigh(Part<kPart>(products, block), patch, states, 8 * block, cap_derivatives);
      Differentiate(Part<kPart>(products, block), Part<kPart>(d_weights, block), states, 8 * block, survivors, cap_derivatives);
      Round<T>(Part<kPart / 2>(weights, block / 2), Part<kPart>(products, block));
      Round<T>(Part<kPart / 2>(d_scores, block / 2), Part<kPart>(d_weights, block));
    }
  }

 private:
  const AttentionBackward& op_;
  FragmentScoring<kIsPlain> scoring_;
  int first_key_;
};

}  // namespace jax_ops
