#pragma once

#include <atomic>

namespace jax_ops {

// For tests and tuning: the Hopper GEMM takes this one of its tiles, counted from the largest, wherever it
// can.
inline std::atomic<int> forced_tile = -1;

}  // namespace jax_ops
