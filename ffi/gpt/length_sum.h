// The float32 sum over the real rows of x[B, S, E].
#pragma once

#include "common/devices.h"
#include "common/tensor.h"

namespace jax_ops {

struct LengthSum {
  Tensor x, lengths, out;  // without lengths, every row is real
};

void Run(const Cpu& cpu, const LengthSum& op);
void Run(const Cuda& cuda, const LengthSum& op);

}  // namespace jax_ops
