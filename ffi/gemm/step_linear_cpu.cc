#include <cmath>
#include <numeric>
#include <vector>

#include "gemm/step_linear.h"

namespace jax_ops {
namespace {

template <class T>
std::vector<T> Normalized(const StepLinear& op) {
  const T *gain = op.norm_weight.as<T>(), *shift = op.norm_bias.as<T>();
  const int64_t width = op.input.dim(-1);
  std::vector<T> values(op.input.as<T>(), op.input.as<T>() + op.input.size());
  for (T* row = values.data(); row < values.data() + values.size(); row += width) {
    const double mean = op.norm_kind == NormKind::kLayer ? std::accumulate(row, row + width, 0.0) / width : 0;
    double squares = 0;
    for (int64_t i = 0; i < width; ++i) squares += (row[i] - mean) * (row[i] - mean);
    const double scale = 1 / std::sqrt(squares / width + op.epsilon);
    for (int64_t i = 0; i < width; ++i)
      row[i] = T((row[i] - mean) * scale * gain[i] + (shift ? shift[i] : 0.f));
  }
  return values;
}

}  // namespace

void Run(const Cpu& cpu, const StepLinear& op) {
  DispatchFloat(op.input, [&]<class T> {
    std::vector<T> normed;
    Tensor input = op.input;
    if (op.norm_weight) input.data = (normed = Normalized<T>(op)).data();
    Run(cpu, Linear{.input = input,
                    .weight = op.weight,
                    .bias = op.bias,
                    .out = op.out,
                    .activation = op.activation,
                    .residual = op.residual,
                    .gated = op.gated});
  });
}

}  // namespace jax_ops
