// A dropout mask is a hash of a row's seed and a column, so that the backward pass and the jnp reference
// (jax_ops/ops/dropout.py) can make it again in any order.
#pragma once

#include "common/tensor.h"

namespace jax_ops {

class DropoutHash {
 public:
  float boost = 1;  // what the survivors are multiplied by

  DropoutHash() = default;
  explicit DropoutHash(double rate)
      : boost(1 / (1 - rate)), threshold_(static_cast<uint32_t>(rate * (1 << 24)) << 8) {}

  // Mix(...) >= threshold. The mixer's last step changes only the low half, which decides only where the high
  // half equals the threshold's; so that step may take the threshold's high half, which saves a shift.
  HOST_DEVICE bool Keeps(uint32_t row_seed, int column) const {
    return (Scramble(row_seed + column * 0x9e3779b9u) ^ threshold_ >> 16) >= threshold_;
  }

 protected:
  HOST_DEVICE static uint32_t Mix(uint32_t x) { return Scramble(x) ^ Scramble(x) >> 16; }

 private:
  HOST_DEVICE static uint32_t Scramble(uint32_t x) {
    x = (x ^ x >> 16) * 0x7feb352du;
    return (x ^ x >> 15) * 0x846ca68bu;
  }

  uint32_t threshold_ = 0;
};

}  // namespace jax_ops
