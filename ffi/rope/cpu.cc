#include <vector>

#include "rope/rope.h"

namespace jax_ops {

void Run(const Cpu& cpu, const Rope& op) {
  const int64_t heads = op.x.dim(1), size = op.x.dim(2), pairs = op.frequencies.size();
  DispatchFloat(op.x, [&]<class T> {
    const Angles<T> turns(op);
    cpu.ParallelFor(op.x.dim(0), Cpu::Grain(heads * size), [&](int64_t begin, int64_t end) {
      std::vector<float> cosines(pairs), sines(pairs);
      for (int64_t token = begin; token < end; ++token) {
        for (int64_t i = 0; i < pairs; ++i) {
          const float angle = 2 * std::numbers::pi * turns(token, i);
          cosines[i] = std::cos(angle);
          sines[i] = std::sin(angle);
        }
        for (int64_t head = token * heads; head < (token + 1) * heads; ++head) {
          const T* x = op.x.as<T>() + head * size;
          T* out = op.out.as<T>() + head * size;
          for (int64_t i = 0; i < pairs; ++i) {
            const float first = x[i], second = x[pairs + i];
            out[i] = T(first * cosines[i] - second * sines[i]);
            out[pairs + i] = T(second * cosines[i] + first * sines[i]);
          }
          std::copy(x + 2 * pairs, x + size, out + 2 * pairs);
        }
      }
    });
  });
}

}  // namespace jax_ops
