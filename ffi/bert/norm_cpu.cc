#include <vector>

#include "bert/norm.h"

namespace jax_ops {
namespace {

template <class T, class Rows>
void Normalize(const Cpu& cpu, const Norm& norm, const Rows& rows) {
  const int64_t width = norm.out.dim(-1);
  const Weights<T> weight(norm.weight), bias(norm.bias);
  cpu.ParallelFor(norm.out.size(0, -1), Cpu::Grain(width), [&](int64_t begin, int64_t end) {
    std::vector<float> values(width);
    for (int64_t row = begin; row < end; ++row) {
      const auto terms = rows(row);
      double sum = 0, squares = 0;
      for (int64_t i = 0; i < width; ++i) sum += values[i] = terms[i];
      const double mean = sum / width;
      for (float& value : values) value -= mean, squares += value * value;
      const float scale = 1 / std::sqrt(squares / width + norm.epsilon);
      T* out = norm.out.as<T>() + row * width;
      for (int64_t i = 0; i < width; ++i) out[i] = T(values[i] * scale * weight[i] + bias[i]);
    }
  });
}

}  // namespace

void Run(const Cpu& cpu, const AddNorm& op) {
  DispatchFloat(op.input,
                [&]<class T> { Normalize<T>(cpu, op.norm, AddNormRows<T>(op.input, op.residual)); });
}

void Run(const Cpu& cpu, const Embedding& op) {
  DispatchFloat(op.norm.out,
                [&]<class T> { Normalize<T>(cpu, op.norm, EmbeddingRows<T>(op.tables, op.ids)); });
}

}  // namespace jax_ops
