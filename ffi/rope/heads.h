// What stands between a block's projection and its attention: an RMS norm of each query and key head, and
// then RoPE. Either is optional.
#pragma once

#include "common/devices.h"
#include "common/tensor.h"

namespace jax_ops {

struct PrepareHeads {
  Tensor qkv, out;                  // [T, N, D]; they may be one buffer, and then the values are not touched
  Tensor query_weight, key_weight;  // [D]
  Tensor rotation;                  // float32 [T, 2, D / 2]: the cosines and the sines
  int64_t queries, keys;            // the first heads, and the next
  float epsilon;
};

void Run(const Cpu& cpu, const PrepareHeads& op);
void Run(const Cuda& cuda, const PrepareHeads& op);

}  // namespace jax_ops
