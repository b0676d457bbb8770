// A linear layer for the few rows of a decoding step, with all that surrounds it in a decoder:
// activation(norm(input) @ weight.T + bias), or input @ weight.T + bias + residual.
#pragma once

#include "gemm/linear.h"

namespace jax_ops {

struct StepLinear {
  Tensor input, weight, bias;
  Tensor norm_weight, norm_bias;  // both for a layer norm, the weight alone for an RMS norm, or neither
  Tensor residual, out;
  float epsilon;
  Activation activation;
  bool gated;       // SwiGLU in place of the activation: the weight's first half holds the gates
  Tensor upcoming;  // a weight that a later kernel reads, to be fetched into the L2 cache meanwhile
};

void Run(const Cpu& cpu, const StepLinear& op);
void Run(const Cuda& cuda, const StepLinear& op);

}  // namespace jax_ops
