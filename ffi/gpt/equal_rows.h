// Finds, for each row of token ids, the first row that equals it.
#pragma once

#include "common/devices.h"
#include "common/tensor.h"

namespace jax_ops {

struct TokenRows {
  const int32_t *ids, *lengths;  // without lengths, every row is full
  int64_t count, width;

  HOST_DEVICE const int32_t* tokens(int64_t row) const { return ids + row * width; }
  HOST_DEVICE int64_t length(int64_t row) const {
    return lengths ? Clamp<int64_t>(lengths[row], 0, width) : width;
  }
};

struct EqualRows {
  TokenRows rows;
  int32_t* first_equal;
  Tensor workspace;  // on CUDA, a hash table with more 4-byte slots than there are rows
};

void Run(const Cpu& cpu, const EqualRows& op);
void Run(const Cuda& cuda, const EqualRows& op);

}  // namespace jax_ops
