#include <cmath>

#include "common/handler.h"
#include "common/loops.h"
#include "common/offsets.h"

namespace jax_ops {

enum class Pooling { kMean, kMax, kFirst, kLast };

inline Pooling PoolingNamed(std::string_view name) {
  if (name == "max") return Pooling::kMax;
  if (name == "cls") return Pooling::kFirst;
  if (name == "last") return Pooling::kLast;
  Require(name == "mean", "unknown mode of pooling");
  return Pooling::kMean;
}

// Reduces one column of one sequence, in a fixed order: atomics would give other bits on each run.
template <class T>
struct PoolColumn {
  static constexpr int kRowsInFlight = 16;

  const T* values;
  float* out;
  Offsets offsets;
  int64_t width;
  Pooling mode;

  HOST_DEVICE void operator()(int64_t i) const {
    const Sequence sequence = offsets[static_cast<int>(i / width)];
    const T* column = values + sequence.start * width + i % width;
    if (sequence.length == 0) {
      out[i] = 0;
    } else if (mode == Pooling::kFirst) {
      out[i] = column[0];
    } else if (mode == Pooling::kLast) {
      out[i] = column[(sequence.length - 1) * width];
    } else {
      out[i] = Reduce(column, sequence.length);
    }
  }

  HOST_DEVICE float Reduce(const T* column, int length) const {
    const float neutral = mode == Pooling::kMax ? -INFINITY : 0.0f;
    float result = neutral;
    for (int first = 0; first < length; first += kRowsInFlight) {
      T loaded[kRowsInFlight];
      for (int j = 0; j < kRowsInFlight; ++j) {
        loaded[j] = column[Clamp(first + j, 0, length - 1) * width];
      }
      float part = neutral;
      for (int j = 0; j < kRowsInFlight; ++j) {
        part = Combine(part, first + j < length ? static_cast<float>(loaded[j]) : neutral);
      }
      result = Combine(result, part);
    }
    return mode == Pooling::kMax ? result : result / length;
  }

  HOST_DEVICE float Combine(float a, float b) const {
    return mode == Pooling::kMean ? a + b : b > a || b != b ? b : a;
  }
};

JAX_OPS_HANDLER(nested_pool) {
  const Tensor values = call.operands<2>()[0], out = call.result();
  const Offsets offsets(call.operands<2>()[1], values.dim(0));
  DispatchFloat(values, [&]<class T> {
    ForEach(device, out.size(),
            PoolColumn<T>{values.as<T>(), out.as<float>(), offsets, values.dim(1),
                          PoolingNamed(call.text("mode"))});
  });
}

}  // namespace jax_ops
