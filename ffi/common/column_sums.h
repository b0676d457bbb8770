// Sums over rows in a fixed order: each strip of rows leaves partial sums in the workspace, and a second step
// adds those up. Atomics would save that step, but not give the same bits on every call.
#pragma once

#include "common/devices.h"
#include "common/tensor.h"

namespace jax_ops {

struct ColumnSums {
  Tensor total;     // float32, of any shape
  Tensor partials;  // workspace: float32 copies of `total`, as many as it holds

  int Strips(int64_t wanted) const { return std::min(wanted, partials.bytes() / total.bytes()); }
  float* strips() const { return static_cast<float*>(partials.data); }

  void Finish(const Cuda& cuda, int strip_count) const;

  // Calls body(begin, end, sums) for strips of the rows, each with zeroed sums of its own, and adds those up.
  void Accumulate(const Cpu& cpu, int64_t rows,
                  const std::function<void(int64_t, int64_t, float*)>& body) const;
};

}  // namespace jax_ops
