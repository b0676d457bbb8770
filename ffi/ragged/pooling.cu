#include "common/loops.h"
#include "ragged/pooling.h"

namespace jax_ops {

// Reduces one column of one sequence, in a fixed order: atomics would give other bits on each run.
template <class T>
struct PoolColumn {
  static constexpr int kRowsInFlight = 16;

  const T* values;
  float* out;
  int64_t width;
  PoolRule rule;

  HOST_DEVICE void operator()(int64_t i) const {
    const Sequence rows = rule.Rows(static_cast<int>(i / width));
    const T* column = values + rows.start * width + i % width;
    const float neutral = rule.neutral();
    float result = neutral;
    for (int first = 0; first < rows.length; first += kRowsInFlight) {
      T loaded[kRowsInFlight];
      for (int j = 0; j < kRowsInFlight; ++j) {
        loaded[j] = column[Clamp(first + j, 0, rows.length - 1) * width];
      }
      float part = neutral;
      for (int j = 0; j < kRowsInFlight; ++j) {
        part = rule.Combine(part, first + j < rows.length ? static_cast<float>(loaded[j]) : neutral);
      }
      result = rule.Combine(result, part);
    }
    out[i] = rule.Finish(result, rows.length);
  }
};

void Run(const Cuda& cuda, const Pool& op) {
  DispatchFloat(op.values, [&]<class T> {
    ForEach(cuda, op.out.size(),
            PoolColumn<T>{op.values.as<T>(), op.out.as<float>(), op.values.dim(1), op.rule});
  });
}

}  // namespace jax_ops
