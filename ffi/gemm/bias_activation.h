// activation(input + bias): the epilogue as a pass of its own, after a product that XLA computed.
#pragma once

#include "gemm/linear.h"

namespace jax_ops {

struct BiasActivation {
  Tensor input, bias, out;
  Activation activation;
  bool gated;  // as in Linear
};

void Run(const Cuda& cuda, const BiasActivation& op);

}  // namespace jax_ops
