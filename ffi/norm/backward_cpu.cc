#include <vector>

#include "norm/backward.h"

namespace jax_ops {
namespace {

// In interleaved partial sums, which the compiler may keep in vector registers.
template <class Term>
float Mean(int64_t count, Term term) {
  constexpr int kLanes = 16;
  float lanes[kLanes] = {};
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) {
    for (int lane = 0; lane < kLanes; ++lane) lanes[lane] += term(i + lane);
  }
  double sum = 0;
  for (; i < count; ++i) sum += term(i);
  for (const float lane : lanes) sum += lane;
  return sum / count;
}

template <class T, class Out, class Rows>
void Differentiate(const Cpu& cpu, const NormBackward& op, const Rows& rows) {
  const int64_t width = rows.width;
  const bool centred = op.kind == NormKind::kLayer, has_offset = op.has_offset();
  const T* sum_cotangent = op.sum_cotangent.as<T>();
  T* d_dropped = op.d_dropped.as<T>();
  std::vector<float> weight(width);
  for (int64_t i = 0; i < width; ++i) weight[i] = Weights<T>(op.weight)[i];

  op.sums.Accumulate(cpu, op.d_sum.size(0, -1), [&](int64_t begin, int64_t end, float* sums) {
    std::vector<float> x(width), dy(width);
    for (int64_t row = begin; row < end; ++row) {
      const auto terms = rows(row);
      const float origin = centred ? terms[0] : 0;
      for (int64_t i = 0; i < width; ++i) x[i] = terms[i] - origin;
      std::copy_n(op.cotangent.as<T>() + row * width, width, dy.begin());

      const float mean = centred ? Mean(width, [&](int64_t i) { return x[i]; }) : 0;
      for (float& value : x) value -= mean;
      const float scale = 1 / std::sqrt(Mean(width, [&](int64_t i) { return x[i] * x[i]; }) + op.epsilon);
      for (int64_t i = 0; i < width; ++i) sums[kDWeight * width + i] += dy[i] * (x[i] *= scale);
      for (int64_t i = 0; i < width; ++i) sums[kDBias * width + i] += dy[i], dy[i] *= weight[i];

      const float shift = centred ? Mean(width, [&](int64_t i) { return dy[i]; }) : 0;
      const float stretch = Mean(width, [&](int64_t i) { return dy[i] * x[i]; });
      Out* d_sum = op.d_sum.as<Out>() + row * width;
      for (int64_t i = 0; i < width; ++i) {
        const float gradient = scale * (dy[i] - shift - x[i] * stretch);
        const float of_first = terms.mask(gradient, i);
        if (has_offset) sums[kDOffset * width + i] += of_first;
        if (d_dropped) d_dropped[row * width + i] = T(of_first);
        d_sum[i] = Out(sum_cotangent ? gradient + sum_cotangent[row * width + i] : gradient);
      }
    }
  });
}

}  // namespace

void Run(const Cpu& cpu, const AddNormBackward& op) {
  DispatchFloat(op.input, [&]<class T> {
    Differentiate<T, T>(cpu, op.norm, AddNormRows<T>(op.input, op.residual, op.dropout));
  });
}

void Run(const Cpu& cpu, const EmbeddingBackward& op) {
  DispatchFloat(op.tables[0],
                [&]<class T> { Differentiate<T, float>(cpu, op.norm, EmbeddingRows<T>(op.tables, op.ids)); });
}

}  // namespace jax_ops
