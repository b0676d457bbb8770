#include "embedding/lookup_backward.h"

namespace jax_ops {

// Each thread owns some of the table's rows, and picks their ids out of all.
void Run(const Cpu& cpu, const LookupBackward& op) {
  const int64_t height = op.d_table.dim(0), width = op.d_table.dim(1), count = op.ids.size();
  const int32_t* ids = op.ids.as<int32_t>();
  const float* rows = op.rows.as<float>();
  float* d_table = op.d_table.as<float>();
  cpu.ParallelFor(height, CeilDiv(height, 16), [&](int64_t begin, int64_t end) {
    std::fill(d_table + begin * width, d_table + end * width, 0.f);
    for (int64_t row = 0; row < count; ++row) {
      if (ids[row] < begin || ids[row] >= end) continue;
      for (int64_t i = 0; i < width; ++i) d_table[ids[row] * width + i] += rows[row * width + i];
    }
  });
}

}  // namespace jax_ops
