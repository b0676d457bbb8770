// Dropout of a row that is held in registers.
#pragma once

#include "common/pack.cuh"
#include "norm/norm.h"

namespace jax_ops {

// Zeroes what `mask` drops of a pack that starts at `column`, and gives a bit for each element that it keeps.
// The survivors are not boosted yet, which would round them.
template <class T, int kCount>
__device__ inline uint32_t Drop(Pack<T, kCount>& pack, const RowMask& mask, int column) {
  uint32_t kept = 0;
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    if (mask.hash.Keeps(mask.seed, column + i)) {
      kept |= 1u << i;
    } else if constexpr (Pack<T, kCount>::kPaired) {
      pack.parts[i / 2] &= i % 2 ? 0x0000ffff : 0xffff0000;
    } else {
      pack.parts[i] = 0;
    }
  }
  return kept;
}

}  // namespace jax_ops
