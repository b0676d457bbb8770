// The gradients of attention. Every kernel makes the probabilities again from the forward pass's log_sum_exp,
// so memory stays linear in the tokens. With dP = d_out V^T and delta = rowsum(d_out * out) - d_log_sum_exp:
//
//   dS = P * (dP - delta)     d_q = scale dS K     d_k = scale dS^T Q     d_v = P^T d_out
//
// With a softcap, d_q and d_k take dS times the cap's derivative. The variant's tables take dS itself.
#pragma once

#include "attention/problem.h"
#include "common/exact_sum.h"

namespace jax_ops {

// What the forward pass left of a query, and its cotangent.
struct ForwardState {
  float log_sum_exp = -INFINITY, d_log_sum_exp = 0;  // as for a query that sees nothing
};

// What the gradient of a score needs to know of its query.
struct QueryState {
  float log_sum_exp;  // +inf for a query that sees nothing, so that all its probabilities come out as 0
  float delta;
  uint32_t seed;
  float sink_probability;
  float d_log_sum_exp;

  HOST_DEVICE float d_sink() const { return -sink_probability * delta; }

  // What delta lacks, given the sum of this query's dS: delta comes from the rounded `out`.
  HOST_DEVICE float Remainder(float d_score_sum) const { return d_score_sum + d_sink() - d_log_sum_exp; }
};

struct ScoreGradient {
  float probability;  // before dropout
  float weight;       // after it: what the value was multiplied by
  float d_score;
  float d_scaled_product;  // d_score, taken back through the softcap
};

// One query's share of its slope's gradient, -sum(dS * distance). Long distances would magnify the rounding
// in delta, so its remainder is taken out.
struct SlopeTerm {
  float moment = 0, mean_distance = 0;

  HOST_DEVICE void Add(float probability, float d_score, float ahead) {
    moment += d_score * fabsf(ahead);
    mean_distance += probability * fabsf(ahead);
  }
  HOST_DEVICE float value(float remainder) const { return remainder * mean_distance - moment; }
};

// The gradients of the variant's tables, as [heads, columns]: the slope, the sink, then the relative bias.
// There are no columns where the variant has no table.
struct TableGradients {
  ExactSum* sums;  // scratch
  float* results;
  int columns;

  HOST_DEVICE ExactSum& slope(int head) const { return sums[int64_t{head} * columns]; }
  HOST_DEVICE ExactSum& sink(int head) const { return sums[int64_t{head} * columns + 1]; }
  HOST_DEVICE ExactSum& bias(int head, int clipped_ahead) const {
    return sums[int64_t{head} * columns + 2 + (columns - 2) / 2 + clipped_ahead];
  }
};

struct AttentionBackward : Attention {
  Heads d_out, d_q, d_k, d_v;
  const float* d_log_sum_exp;  // optional, [query rows, heads]
  TableGradients d_tables;

  // On CUDA only. `counter` has an int for each pass, and d_tables.sums follows it in the same scratch.
  Tensor key_schedule;
  float* states;  // scratch, [planes, heads, query rows]: what the pass by query leaves for the pass by key

  enum StatePlane { kLogSumExp, kDelta, kSeed, kStatePlanes };
  HOST_DEVICE float* state_plane(int plane, int head) const {
    return states + (int64_t{plane} * heads + head) * layout.query_rows();
  }
  HOST_DEVICE void SaveState(int head, int row, const QueryState& state) const {
    state_plane(kLogSumExp, head)[row] = state.log_sum_exp;
    state_plane(kDelta, head)[row] = state.delta;
    if (dropout) state_plane(kSeed, head)[row] = std::bit_cast<float>(state.seed);
  }
  HOST_DEVICE QueryState SavedState(int head, int row) const {
    return {.log_sum_exp = state_plane(kLogSumExp, head)[row],
            .delta = state_plane(kDelta, head)[row],
            .seed = dropout ? std::bit_cast<uint32_t>(state_plane(kSeed, head)[row]) : 0};
  }

  HOST_DEVICE ForwardState Forward(int head, int64_t row) const {
    return {log_sum_exp[row * heads + head], d_log_sum_exp ? d_log_sum_exp[row * heads + head] : 0};
  }

  // `product` is the query's d_out . out.
  HOST_DEVICE QueryState State(int head, int64_t row, float product) const {
    return State(head, row, product, Forward(head, row));
  }
  HOST_DEVICE QueryState State(int head, int64_t row, float product, const ForwardState& forward) const {
    const bool is_empty = forward.log_sum_exp == -INFINITY;
    const float log_sum = is_empty ? INFINITY : forward.log_sum_exp;
    const float d_log_sum = is_empty ? 0 : forward.d_log_sum_exp;
    return {.log_sum_exp = log_sum,
            .delta = is_empty ? 0 : product - d_log_sum,
            .seed = dropout ? dropout.RowSeed(head, row) : 0,
            .sink_probability = variant.sinks ? expf(variant.sink(head) - log_sum) : 0,
            .d_log_sum_exp = d_log_sum};
  }

  // For one query and the key at place `key` of its sequence, from the products q . k and d_out . v.
  // `exists` is false where a tile overhangs the sequence.
  HOST_DEVICE ScoreGradient Differentiate(const Scoring& scoring, const QueryState& query, int key, int ahead,
                                          bool exists, float product, float d_weight) const {
    if (!exists || !variant.window.Contains(ahead)) return {};
    const Scoring::Score score = scoring(product, ahead);
    const float probability = expf(score.value - query.log_sum_exp);
    const float kept = !dropout || dropout.Keeps(query.seed, key) ? dropout.boost : 0;
    const float d_score = probability * (d_weight * kept - query.delta);
    return {probability, probability * kept, d_score, d_score * score.cap_derivative};
  }
};

void Run(const Cpu& cpu, const AttentionBackward& op);
void Run(const Cuda& cuda, const AttentionBackward& op);

}  // namespace jax_ops
