// A linear layer for the few rows of a decoding step, with all that surrounds it in a decoder:
// activation(norm(input) @ weight.T + bias), or input @ weight.T + bias + residual.
#pragma once

#include <optional>

#include "gemm/linear.h"
#include "norm/norm.h"

namespace jax_ops {

struct StepLinear {
  Tensor input, weight, bias;
  std::optional<NormKind> norm_kind;
  Tensor norm_weight, norm_bias;
  float epsilon = 0;
  Tensor residual, out;
  Activation activation = Activation::kNone;
  bool gated = false;  // as in Linear
  // Of a float8 weight, as in Linear. Its norm has Float8Gain for a weight, and the activations stay wide.
  Tensor scale, out_scale;
};

void Run(const Cpu& cpu, const StepLinear& op);
void Run(const Cuda& cuda, const StepLinear& op);

// Hopper's kernel. It takes a norm only for a lone row.
inline constexpr int kWidestLoneRow = 4096;
bool CanStream(const Cuda& cuda, const StepLinear& op);
void Stream(const Cuda& cuda, const StepLinear& op);

}  // namespace jax_ops
