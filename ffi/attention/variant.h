// Which keys a query sees, and how a score changes. Every attention kernel asks here: forward, backward and
// decoding, on the GPU and on the CPU.
//
// A query stands at a position among its keys, and a key lies `ahead` of it by key - position. Its score is
//
//   Cap(scale * q . k) - slope * |ahead| + relative_bias[clip(ahead)]
#pragma once

#include <cmath>

#include "common/tensor.h"

namespace jax_ops {

struct Range {
  int begin, end;

  HOST_DEVICE int size() const { return end - begin; }
};

// A query sees the keys from `left` before it to `right` after it. Causal attention has right = 0.
struct Window {
  static constexpr int kUnbounded = 1 << 29;  // more than any length, and safe to add to a position
  int left = kUnbounded, right = kUnbounded;

  HOST_DEVICE int Begin(int position) const { return position - left; }
  HOST_DEVICE int End(int position) const { return position + right + 1; }
  HOST_DEVICE bool Contains(int ahead) const { return Begin(0) <= ahead && ahead < End(0); }

  // Those of `length` keys that any of `count` queries sees, the first of them at `position`.
  HOST_DEVICE Range Seen(int position, int count, int length) const {
    const int begin = Clamp(Begin(position), 0, length);
    return {begin, Clamp(End(position + count - 1), begin, length)};
  }

  // The same from a key's side: the queries that see it.
  HOST_DEVICE Window Mirrored() const { return {right, left}; }
};

// The scores of one head.
struct Scoring {
  float scale, softcap, slope;
  const float* relative_bias;  // [2 * radius + 1]
  int radius;

  // With a softcap, a score is softcap * tanh(CapArgument(product)).
  HOST_DEVICE float CapArgument(float product) const { return product * (scale / softcap); }
  HOST_DEVICE static float CapDerivative(float tanh) { return 1 - tanh * tanh; }
  HOST_DEVICE static float WithAlibi(float score, float slope, float ahead) {
    return score - slope * fabsf(ahead);
  }
  HOST_DEVICE int Clipped(int ahead) const { return Clamp(ahead, -radius, radius); }
  HOST_DEVICE const float& Bias(int ahead) const {
    return relative_bias[Clamp(ahead + radius, 0, 2 * radius)];
  }

  struct Score {
    float value;
    float cap_derivative;  // of the value by scale * product
  };

  // All steps for one score. The tensor-core kernels take them a tile at a time; see fragment.cuh.
  HOST_DEVICE Score operator()(float product, int ahead) const {
    Score score{product * scale, 1};
    if (softcap > 0) {
      const float tanh = tanhf(CapArgument(product));
      score = {softcap * tanh, CapDerivative(tanh)};
    }
    score.value = WithAlibi(score.value, slope, ahead);
    if (relative_bias) score.value += Bias(ahead);
    return score;
  }
};

// A number for each head, in any float type.
class PerHead {
 public:
  PerHead() = default;
  explicit PerHead(const Tensor& values) : data_(values.data), type_(values.type) {}

  HOST_DEVICE explicit operator bool() const { return data_ != nullptr; }
  HOST_DEVICE float operator[](int head) const {
    if (type_ == Type::kFloat16) return static_cast<const Float16*>(data_)[head];
    if (type_ == Type::kBFloat16) return static_cast<const BFloat16*>(data_)[head];
    return static_cast<const float*>(data_)[head];
  }

 private:
  const void* data_ = nullptr;
  Type type_ = Type::kOther;
};

struct Variant {
  float scale = 1;
  Window window;
  float softcap = 0;  // 0 for none
  PerHead slopes, sinks;
  const float* relative_bias = nullptr;  // [heads, 2 * radius + 1]
  int radius = 0;

  HOST_DEVICE Scoring scoring(int head) const {
    const float* row = relative_bias ? relative_bias + int64_t{head} * (2 * radius + 1) : nullptr;
    return {scale, softcap, slopes ? slopes[head] : 0, row, radius};
  }

  // One more logit in each of the head's softmaxes, which has no value.
  HOST_DEVICE float sink(int head) const { return sinks ? sinks[head] : -INFINITY; }

  // Whether a score is just scale * q . k.
  HOST_DEVICE bool only_scales() const { return softcap == 0 && !slopes && !relative_bias; }
};

}  // namespace jax_ops
