#include "common/column_sums.h"

namespace jax_ops {

void ColumnSums::Accumulate(const Cpu& cpu, int64_t rows,
                            const std::function<void(int64_t, int64_t, float*)>& body) const {
  constexpr int kRowsToStrip = 64;
  const int64_t count = Strips(CeilDiv(rows, kRowsToStrip)), columns = total.size();
  cpu.Fill(strips(), 0, count * total.bytes());
  cpu.ParallelFor(count, 1, [&](int64_t strip, int64_t) {
    body(rows * strip / count, rows * (strip + 1) / count, strips() + strip * columns);
  });
  float* sums = total.as<float>();
  std::fill_n(sums, columns, 0.f);
  for (int64_t strip = 0; strip < count; ++strip) {
    for (int64_t i = 0; i < columns; ++i) sums[i] += strips()[strip * columns + i];
  }
}

}  // namespace jax_ops
