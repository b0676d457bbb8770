// Softmax over the last axis of scores[B, H, S, S], inside each sequence's length x length corner.
#pragma once

#include "common/devices.h"
#include "common/tensor.h"

namespace jax_ops {

struct CornerSoftmax {
  Tensor scores, lengths, out;
};

void Run(const Cpu& cpu, const CornerSoftmax& op);
void Run(const Cuda& cuda, const CornerSoftmax& op);

}  // namespace jax_ops
