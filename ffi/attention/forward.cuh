// What the three forward kernels share.
#pragma once

#include "attention/problem.h"
#include "attention/schedule.h"
#include "common/launch.cuh"

namespace jax_ops {

void AttendExactly(const Cuda& cuda, const Attention& op);   // any type and head size
void AttendWithMma(const Cuda& cuda, const Attention& op);   // 16-bit types; head size 32, 64 or 128
void AttendOnHopper(const Cuda& cuda, const Attention& op);  // 16-bit types; head size 32 or 64; plain scores

// Whether scores are just a positive multiple of q . k, so that the scale can be folded into the exponent.
inline bool HasPlainScores(const Attention& op) { return op.scale > 0 && !op.slopes && !op.dropout; }

// Zeroes the spare rows in steps of one Unit. `thread` counts all `threads` of the grid that call this.
template <class T, class Unit>
__device__ inline void ClearSpareRows(const Attention& op, int64_t thread, int64_t threads) {
  const int64_t first = op.queries.total(), rows = op.queries.capacity - first;
  Unit* out = reinterpret_cast<Unit*>(op.out.at<T>(first, 0));
  for (int64_t i = thread; i < rows * op.out.row_stride() / (sizeof(Unit) / sizeof(T)); i += threads)
    out[i] = Unit{};
  for (int head = 0; op.log_sum_exp && head < op.heads; ++head) {
    for (int64_t i = thread; i < rows; i += threads)
      op.log_sum_exp[head * op.queries.capacity + first + i] = -INFINITY;
  }
}

}  // namespace jax_ops
