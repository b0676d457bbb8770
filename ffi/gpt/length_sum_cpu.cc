#include <vector>

#include "gpt/length_sum.h"

namespace jax_ops {

void Run(const Cpu& cpu, const LengthSum& op) {
  const int64_t height = op.x.dim(1), width = op.x.dim(2);
  const int32_t* lengths = op.lengths.as<int32_t>();
  DispatchFloat(op.x, [&]<class T> {
    cpu.ParallelFor(op.x.dim(0), Cpu::Grain(height * width), [&](int64_t begin, int64_t end) {
      std::vector<double> sums;  // one float would lose digits over a long run of additions
      for (int64_t b = begin; b < end; ++b) {
        sums.assign(width, 0);
        const T* row = op.x.as<T>() + b * height * width;
        for (int64_t left = lengths ? Clamp<int64_t>(lengths[b], 0, height) : height; left > 0;
             --left, row += width) {
          for (int64_t i = 0; i < width; ++i) sums[i] += row[i];
        }
        std::ranges::copy(sums, op.out.as<float>() + b * width);
      }
    });
  });
}

}  // namespace jax_ops
