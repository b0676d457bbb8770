// The cotangent of a linear layer's sums from that of their GELU, and in the same pass the bias's gradient.
#pragma once

#include <cmath>

#include "common/column_sums.h"

namespace jax_ops {

struct GeluBackward {
  Tensor sums, cotangent, d_sums;  // rows of a multiple of 8 elements
  ColumnSums d_bias;
};

void Run(const Cpu& cpu, const GeluBackward& op);
void Run(const Cuda& cuda, const GeluBackward& op);

// Phi(x) + x phi(x). The tail 1 - Phi(|x|) is phi(x) times a polynomial (Abramowitz and Stegun 26.2.17,
// within 7.5e-8), so both terms share one exponential and the GPU keeps up with its memory.
HOST_DEVICE inline float GeluSlope(float x) {
#ifdef __CUDA_ARCH__
  const float t = __fdividef(1, 1 + 0.2316419f * fabsf(x)), density = 0.39894228f * __expf(-0.5f * x * x);
#else
  const float t = 1 / (1 + 0.2316419f * fabsf(x)), density = 0.39894228f * expf(-0.5f * x * x);
#endif
  const float ratio =
      t * (0.31938153f + t * (-0.35656378f + t * (1.7814779f + t * (-1.821256f + t * 1.3302744f))));
  const float excess = density * (fabsf(x) - ratio);
  return x < 0 ? -excess : 1 + excess;
}

}  // namespace jax_ops
