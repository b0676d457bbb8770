#include <cmath>
#include <vector>

#include "ragged/corner_softmax.h"

namespace jax_ops {

void Run(const Cpu& cpu, const CornerSoftmax& op) {
  const int64_t width = op.scores.dim(3), rows_per_sequence = op.scores.size(1, 3);
  DispatchFloat(op.scores, [&]<class T> {
    cpu.ParallelFor(op.scores.size(0, 3), Cpu::Grain(4 * width), [&](int64_t begin, int64_t end) {
      std::vector<float> values;
      for (int64_t row = begin; row < end; ++row) {
        const int64_t length = Clamp<int64_t>(op.lengths.as<int32_t>()[row / rows_per_sequence], 0, width);
        const T* scores = op.scores.as<T>() + row * width;
        values.assign(scores, scores + (row % width < length ? length : 0));
        float top = -INFINITY;
        for (const float value : values) top = std::max(top, value);
        if (top == -INFINITY) top = 0;
        double sum = 0;
        for (float& value : values) sum += value = std::exp(value - top);
        const float scale = sum == 0 ? 0 : 1 / sum;
        T* out = op.out.as<T>() + row * width;
        T* rest = std::ranges::transform(values, out, [=](float value) { return T(value * scale); }).out;
        std::fill(rest, out + width, T(0.f));
      }
    });
  });
}

}  // namespace jax_ops
