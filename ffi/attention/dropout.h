// The dropout mask is a hash of a seed, the query's row and the key's place in its sequence, so that the
// backward pass and the jnp reference (dropout_keeps) can make it again in any order.
#pragma once

#include "common/tensor.h"

namespace jax_ops {

class Dropout {
 public:
  float boost = 1;  // what the survivors are multiplied by

  Dropout() = default;
  // `seeds` is [heads] for packed rows. For a padded batch it is [batch, heads], and rows count from the
  // start of their own batch entry, so that the mask does not depend on how the batch is sharded.
  Dropout(const Tensor& seeds, double rate, int64_t rows_per_seed)
      : boost(1 / (1 - rate)),
        seeds_(seeds.as<uint32_t>()),
        heads_(seeds ? seeds.dim(-1) : 0),
        rows_per_seed_(rows_per_seed),
        threshold_(static_cast<uint32_t>(rate * (1 << 24)) << 8) {}

  HOST_DEVICE explicit operator bool() const { return seeds_ != nullptr; }

  HOST_DEVICE uint32_t RowSeed(int head, uint32_t row) const {
    return Mix(seeds_[int64_t{row / rows_per_seed_} * heads_ + head] ^ Mix(row % rows_per_seed_));
  }

  // Mix(...) >= threshold. The mixer's last step changes only the low half, which decides only where the high
  // half equals the threshold's; so that step may take the threshold's high half, which saves a shift.
  HOST_DEVICE bool Keeps(uint32_t row_seed, int key) const {
    return (Scramble(row_seed + key * 0x9e3779b9u) ^ threshold_ >> 16) >= threshold_;
  }

 private:
  HOST_DEVICE static uint32_t Scramble(uint32_t x) {
    x = (x ^ x >> 16) * 0x7feb352du;
    return (x ^ x >> 15) * 0x846ca68bu;
  }
  HOST_DEVICE static uint32_t Mix(uint32_t x) { return Scramble(x) ^ Scramble(x) >> 16; }

  const uint32_t* seeds_ = nullptr;
  uint32_t heads_ = 0, rows_per_seed_ = 1, threshold_ = 0;
};

}  // namespace jax_ops
