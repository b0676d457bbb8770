// Dropout of probabilities: a row is a query of one head, and a column is a key's place in its sequence.
#pragma once

#include "common/dropout.h"

namespace jax_ops {

class Dropout : public DropoutHash {
 public:
  Dropout() = default;
  // `seeds` is [heads] for packed rows. For a padded batch it is [batch, heads], and rows count from the
  // start of their own batch entry, so that the mask does not depend on how the batch is sharded.
  Dropout(const Tensor& seeds, double rate, int64_t rows_per_seed)
      : DropoutHash(rate),
        seeds_(seeds.as<uint32_t>()),
        heads_(seeds ? seeds.dim(-1) : 0),
        rows_per_seed_(rows_per_seed) {}

  HOST_DEVICE explicit operator bool() const { return seeds_ != nullptr; }

  HOST_DEVICE uint32_t RowSeed(int head, uint32_t row) const {
    return Mix(seeds_[int64_t{row / rows_per_seed_} * heads_ + head] ^ Mix(row % rows_per_seed_));
  }

 private:
  const uint32_t* seeds_ = nullptr;
  uint32_t heads_ = 0, rows_per_seed_ = 1;
};

}  // namespace jax_ops
