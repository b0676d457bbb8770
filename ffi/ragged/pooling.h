// One float32 row for each sequence of a packed array. An empty sequence gives zeros.
#pragma once

#include <cmath>

#include "common/devices.h"
#include "common/offsets.h"

namespace jax_ops {

enum class Pooling { kMean, kMax, kFirst, kLast };

// Which rows a pool reads, and how it joins them. The first or the last row is the mean of that row alone.
struct PoolRule {
  Offsets offsets;
  Pooling mode;

  HOST_DEVICE Sequence Rows(int b) const {
    const Sequence all = offsets[b];
    if (all.length == 0 || mode == Pooling::kMean || mode == Pooling::kMax) return all;
    return {mode == Pooling::kFirst ? all.start : all.start + all.length - 1, 1};
  }

  HOST_DEVICE float neutral() const { return mode == Pooling::kMax ? -INFINITY : 0.f; }

  // A NaN wins a maximum.
  template <class Real>
  HOST_DEVICE Real Combine(Real a, Real b) const {
    if (mode != Pooling::kMax) return a + b;
    return b > a || b != b ? b : a;
  }

  HOST_DEVICE float Finish(float combined, int length) const {
    if (length == 0) return 0;
    return mode == Pooling::kMax ? combined : combined / length;
  }
};

struct Pool {
  Tensor values, out;  // [T, E], [B, E]
  PoolRule rule;
};

void Run(const Cpu& cpu, const Pool& op);
void Run(const Cuda& cuda, const Pool& op);

}  // namespace jax_ops
