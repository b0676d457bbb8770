// A linear layer for the few rows of a decoding step, with all that surrounds it in a decoder:
// activation(norm(input) @ weight.T + bias) + residual.
#pragma once

#include <cmath>

#include "common/devices.h"
#include "common/tensor.h"

namespace jax_ops {

struct StepLinear {
  // kSwiglu: the weight's first half holds the gates, and the result is half as wide.
  enum class Activation { kNone, kRelu, kGelu, kGeluTanh, kSwiglu };

  Tensor input, weight, bias;
  Tensor norm_weight, norm_bias;  // both for a layer norm, the weight alone for an RMS norm, or neither
  Tensor residual, out;
  float epsilon;
  Activation activation;

  HOST_DEVICE static float Activate(Activation activation, float x) {
    switch (activation) {
      case Activation::kRelu:
        return x < 0 ? 0 : x;
      case Activation::kGelu:
        return 0.5f * x * (1 + erff(x * 0.70710678f));
      case Activation::kGeluTanh:
        return 0.5f * x * (1 + tanhf(0.79788456f * (x + 0.044715f * x * x * x)));
      case Activation::kSwiglu:
        return x / (1 + expf(-x));
      default:
        return x;
    }
  }
};

void Run(const Cpu& cpu, const StepLinear& op);
void Run(const Cuda& cuda, const StepLinear& op);

}  // namespace jax_ops
