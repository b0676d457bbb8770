#include "gemm/gelu_backward.h"

namespace jax_ops {

void Run(const Cpu& cpu, const GeluBackward& op) {
  DispatchFloat(op.sums, [&]<class T> {
    const int64_t width = op.sums.dim(-1);
    const T *sums = op.sums.as<T>(), *cotangent = op.cotangent.as<T>();
    T* d_sums = op.d_sums.as<T>();
    op.d_bias.Accumulate(cpu, op.sums.size(0, -1), [&](int64_t begin, int64_t end, float* d_bias) {
      for (int64_t first = begin * width; first < end * width; first += width) {
        for (int64_t i = 0; i < width; ++i) {
          const float gradient = cotangent[first + i] * GeluSlope(sums[first + i]);
          d_sums[first + i] = T(gradient), d_bias[i] += gradient;
        }
      }
    });
  });
}

}  // namespace jax_ops
