// The gradients of packed attention. Every kernel makes the probabilities again from the forward pass's
// log_sum_exp, so memory stays linear in the tokens. With dP = d_out V^T and delta = rowsum(d_out * out):
//
//   dS = P * (dP - delta)     d_q = scale dS K     d_k = scale dS^T Q     d_v = P^T d_out
#pragma once

#include <cmath>
#include <numbers>

#include "attention/problem.h"

namespace jax_ops {

// What the gradient of a score needs to know of its query. Logarithms are to base 2.
struct alignas(16) QueryState {
  float log_sum_exp, delta, slope;
  uint32_t seed;
};

struct ScoreGradient {
  float probability;  // before dropout
  float weight;       // after it: what the value was multiplied by
  float d_score;
};

// One query's share of its slope's gradient, -sum(dS * distance). dS sums to zero but for the rounding of
// `out` in delta, which long distances would magnify, so that remainder is taken out.
struct SlopeTerm {
  float moment = 0, remainder = 0, mean_distance = 0;

  HOST_DEVICE void Add(const ScoreGradient& gradient, int behind) {
    const float distance = abs(behind);
    moment += gradient.d_score * distance;
    remainder += gradient.d_score;
    mean_distance += gradient.probability * distance;
  }
  HOST_DEVICE float value() const { return remainder * mean_distance - moment; }
};

struct AttentionBackward : Attention {
  Heads d_out, d_q, d_k, d_v;
  float* slope_terms;  // receives [heads, query rows], with zeros where there are no slopes
  QueryState* states;  // workspace on CUDA, [heads, query rows]

  HOST_DEVICE float scale_log2() const { return scale * std::numbers::log2e_v<float>; }
  HOST_DEVICE int64_t index(int head, int64_t row) const { return head * queries.capacity + row; }

  template <class T>
  HOST_DEVICE QueryState State(int head, int64_t row, float delta) const {
    constexpr float kToBase2 = std::numbers::log2e_v<float>;
    const Weights<T> slope = slope_values<T>();
    return {log_sum_exp[index(head, row)] * kToBase2, delta, slope ? slope[head] * kToBase2 : 0,
            dropout ? dropout.RowSeed(head, row) : 0};
  }

  // For one query and the key at position `key`, which lies `behind` places before it, from the products
  // q . k and d_out . v. `exists` is false where a tile overhangs the sequence.
  HOST_DEVICE ScoreGradient Differentiate(const QueryState& query, int key, int behind, bool exists, float qk,
                                          float d_weight) const {
    const float exponent = qk * scale_log2() - query.log_sum_exp - query.slope * abs(behind);
    const float probability = exists && (!causal || behind >= 0) ? exp2f(exponent) : 0;
    const float kept = dropout.Keeps(query.seed, key) ? dropout.boost : 0;  // 1 without dropout
    return {probability, probability * kept, probability * (d_weight * kept - query.delta)};
  }

  HOST_DEVICE bool has_slopes() const { return slopes.data != nullptr; }

 private:
  template <class T>
  HOST_DEVICE Weights<T> slope_values() const {
    Weights<T> values;
    values.data = slopes.data, values.is_float = slopes.type == Type::kFloat32;
    return values;
  }
};

void Run(const Cpu& cpu, const AttentionBackward& op);
void Run(const Cuda& cuda, const AttentionBackward& op);

}  // namespace jax_ops
