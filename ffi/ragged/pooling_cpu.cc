#include <vector>

#include "ragged/pooling.h"

namespace jax_ops {

void Run(const Cpu& cpu, const Pool& op) {
  const int64_t batch = op.out.dim(0), width = op.out.dim(1);
  const PoolRule rule = op.rule;
  DispatchFloat(op.values, [&]<class T> {
    cpu.ParallelFor(batch, Cpu::Grain(op.values.size() / batch), [&](int64_t begin, int64_t end) {
      std::vector<double> combined;  // one float would lose digits over a long run of additions
      for (int64_t b = begin; b < end; ++b) {
        const Sequence rows = rule.Rows(b);
        combined.assign(width, rule.neutral());
        for (int64_t row = rows.start; row < rows.start + rows.length; ++row) {
          const T* values = op.values.as<T>() + row * width;
          for (int64_t i = 0; i < width; ++i) combined[i] = rule.Combine<double>(combined[i], values[i]);
        }
        float* out = op.out.as<float>() + b * width;
        for (int64_t i = 0; i < width; ++i) out[i] = rule.Finish(combined[i], rows.length);
      }
    });
  });
}

}  // namespace jax_ops
