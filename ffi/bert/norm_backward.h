// The gradients of the layer norms in norm.h.
#pragma once

#include "bert/norm.h"

namespace jax_ops {

struct AddNormBackward {
  Tensor input, residual, weight, cotangent;
  Tensor d_sum, d_weight, d_bias;
  float epsilon;
};

void Run(const Cpu& cpu, const AddNormBackward& op);

}  // namespace jax_ops
