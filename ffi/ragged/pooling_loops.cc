#include <cmath>

#include "common/handler.h"
#include "common/loops.h"
#include "common/offsets.h"

namespace jax_ops {

// Reduces one column of one sequence, in a fixed order: atomics would give other bits on each run.
template <class T>
struct PoolColumn {
  static constexpr int kRowsInFlight = 16;

  const T* values;
  float* out;
  Offsets offsets;
  int64_t width;
  bool maximum;

  HOST_DEVICE void operator()(int64_t i) const {
    const Sequence sequence = offsets[static_cast<int>(i / width)];
    const T* column = values + sequence.start * width + i % width;
    const float neutral = maximum ? -INFINITY : 0.0f;
    float result = neutral;
    for (int first = 0; first < sequence.length; first += kRowsInFlight) {
      T loaded[kRowsInFlight];
      for (int j = 0; j < kRowsInFlight; ++j) {
        loaded[j] = column[Clamp(first + j, 0, sequence.length - 1) * width];
      }
      float part = neutral;
      for (int j = 0; j < kRowsInFlight; ++j) {
        part = Combine(part, first + j < sequence.length ? static_cast<float>(loaded[j]) : neutral);
      }
      result = Combine(result, part);
    }
    out[i] = sequence.length == 0 ? 0.0f : maximum ? result : result / sequence.length;
  }

  HOST_DEVICE float Combine(float a, float b) const { return !maximum ? a + b : b > a || b != b ? b : a; }
};

JAX_OPS_HANDLER(pool_sequences) {
  const Tensor values = call.operands<2>()[0], out = call.result();
  const Offsets offsets(call.operands<2>()[1], values.dim(0));
  DispatchFloat(values, [&]<class T> {
    ForEach(device, out.size(),
            PoolColumn<T>{values.as<T>(), out.as<float>(), offsets, values.dim(1), call.flag("maximum")});
  });
}

}  // namespace jax_ops
