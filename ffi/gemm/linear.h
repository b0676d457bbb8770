// out = norm(activation(input @ weight.T + bias) + residual), where every step but the product is optional.
#pragma once

#include <string_view>

#include "common/devices.h"
#include "common/tensor.h"
#include "norm/norm.h"

namespace jax_ops {

enum class Activation { kNone, kRelu, kGelu, kGeluTanh, kSilu };

// Whether the activated first half of the sums multiplies the second half.
inline bool IsGated(std::string_view name) {
  return name == "swiglu" || name == "geglu" || name == "geglu_tanh";
}

// For a gated activation, the function that its gates pass through.
inline Activation ActivationNamed(std::string_view name) {
  if (name == "relu") return Activation::kRelu;
  if (name == "gelu" || name == "geglu") return Activation::kGelu;
  if (name == "gelu_tanh" || name == "geglu_tanh") return Activation::kGeluTanh;
  if (name == "silu" || name == "swiglu") return Activation::kSilu;
  Require(name == "none", "unknown activation");
  return Activation::kNone;
}

struct Linear {
  Tensor input, weight, bias;  // [..., k], [n, k], [n]
  Tensor out;                  // [..., n], or [..., n / 2] if gated
  Activation activation = Activation::kNone;
  Tensor pre_activation;  // a second result, for the backward pass: input @ weight.T + bias
  Tensor residual;        // never together with an activation; may be `out` itself
  Tensor norm_weight, norm_bias;
  float epsilon = 0;
  bool gated = false;  // the weight's first half makes the gates, and its second half the values

  // The rest is for CUDA alone. The first three are as in Norm.
  NormKind norm_kind = NormKind::kLayer;
  Tensor sum, narrow;
  Tensor scale;      // float32 [n], of the products where they are of float8; those have a bias
  Tensor out_scale;  // float32, of each column after the activation; `out` is then float8

  bool has_norm() const { return norm_weight || narrow; }
  const Tensor& result() const { return out ? out : sum; }
};

void Run(const Cpu& cpu, const Linear& op);
void Run(const Cuda& cuda, const Linear& op);

}  // namespace jax_ops
