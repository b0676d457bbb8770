#include <vector>

#include "bert/norm_backward.h"

namespace jax_ops {

void Run(const Cpu&, const AddNormBackward& op) {
  DispatchFloat(op.input, [&]<class T> {
    const AddNormRows<T> rows(op.input, op.residual);
    const Weights<T> weight(op.weight);
    const int64_t width = rows.width;
    std::vector<double> x(width), d_weight(width), d_bias(width);
    for (int64_t row = 0; row < op.input.size(0, -1); ++row) {
      const T* dy = op.cotangent.as<T>() + row * width;
      double mean = 0, variance = 0, along = 0, across = 0;
      for (int64_t i = 0; i < width; ++i) mean += x[i] = rows(row)[i];
      for (double& value : x) value -= mean / width, variance += value * value / width;
      const double scale = 1 / std::sqrt(variance + op.epsilon);
      for (int64_t i = 0; i < width; ++i) {
        x[i] *= scale;
        along += dy[i] * weight[i] / width, across += dy[i] * weight[i] * x[i] / width;
        d_weight[i] += dy[i] * x[i], d_bias[i] += dy[i];
      }
      for (int64_t i = 0; i < width; ++i) {
        op.d_sum.as<T>()[row * width + i] = T(scale * (dy[i] * weight[i] - along - x[i] * across));
      }
    }
    std::ranges::copy(d_weight, op.d_weight.as<float>());
    std::ranges::copy(d_bias, op.d_bias.as<float>());
  });
}

}  // namespace jax_ops
