// An activation as Python names it.
#pragma once

#include <string_view>

#include "gemm/linear.h"

namespace jax_ops {

inline Activation ActivationNamed(std::string_view name) {
  if (name == "relu") return Activation::kRelu;
  if (name == "gelu") return Activation::kGelu;
  if (name == "gelu_tanh") return Activation::kGeluTanh;
  Require(name == "none", "unknown activation");
  return Activation::kNone;
}

}  // namespace jax_ops
