// The gradient of a linear layer's input, with the step that follows it in the backward pass.
#pragma once

#include "common/column_sums.h"

namespace jax_ops {

// out = cotangent @ weight + addend, or cotangent @ weight * GeluSlope(gelu_input).
struct LinearBackward {
  Tensor cotangent, weight, out;  // [..., n], [n, k], [..., k]
  Tensor addend, gelu_input;      // one of the two, like `out`
  ColumnSums d_bias;              // of `out`, with `gelu_input`; it needs a strip for every 64 rows
};

void Run(const Cuda& cuda, const LinearBackward& op);

}  // namespace jax_ops
