// A linear layer for the few rows of a decoding step, with all that surrounds it in a decoder:
// activation(norm(input) @ weight.T + bias), or input @ weight.T + bias + residual.
#pragma once

#include "gemm/linear.h"
#include "norm/norm.h"

namespace jax_ops {

struct StepLinear {
  Tensor input, weight, bias;
  Tensor norm_weight, norm_bias;  // without the weight there is no norm
  Tensor residual, out;
  float epsilon;
  Activation activation;
  bool gated;       // as in Linear
  Tensor upcoming;  // a weight that a later kernel reads, to be fetched into the L2 cache meanwhile
  NormKind norm_kind;
};

void Run(const Cpu& cpu, const StepLinear& op);
void Run(const Cuda& cuda, const StepLinear& op);

}  // namespace jax_ops
