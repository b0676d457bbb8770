#include <cmath>

#include "rope/heads.h"

namespace jax_ops {
namespace {

template <class T>
void PrepareHead(const T* x, T* out, int64_t size, Weights<T> weight, const float* rotation, float epsilon) {
  float squares = 0;
  for (int64_t i = 0; weight && i < size; ++i) squares += x[i] * x[i];
  const float scale = 1 / std::sqrt(squares / size + epsilon);
  const auto normed = [&](int64_t i) { return weight ? x[i] * scale * weight[i] : float{x[i]}; };
  for (int64_t low = 0, high = size / 2; high < size; ++low, ++high) {
    const float first = normed(low), second = normed(high);
    out[low] = T(rotation ? first * rotation[low] - second * rotation[high] : first);
    out[high] = T(rotation ? second * rotation[low] + first * rotation[high] : second);
  }
}

}  // namespace

void Run(const Cpu& cpu, const PrepareHeads& op) {
  const int64_t heads = op.qkv.dim(1), size = op.qkv.dim(2), prepared = op.queries + op.keys;
  DispatchFloat(op.qkv, [&]<class T> {
    const HeadTargets<T> targets(op);
    cpu.ParallelFor(op.qkv.dim(0), Cpu::Grain(heads * size), [&](int64_t begin, int64_t end) {
      for (int64_t token = begin; token < end; ++token) {
        const T* x = op.qkv.as<T>() + token * heads * size;
        const float* rotation = op.rotation ? op.rotation.as<float>() + token * size : nullptr;
        for (int64_t head = 0; head < heads; ++head, x += size) {
          T* target = targets.Of(token, targets.Slot(token), head);
          const Weights<T> weight(head < op.queries ? op.query_weight : op.key_weight);
          if (target && head < prepared) {
            PrepareHead(x, target, size, weight, rotation, op.epsilon);
          } else if (target && target != x) {
            std::copy_n(x, size, target);
          }
        }
      }
    });
  });
}

}  // namespace jax_ops
