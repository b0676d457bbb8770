// Rotary position embeddings: element i of a head turns with element i + F, by position * frequencies[i].
#pragma once

#include <cmath>
#include <numbers>

#include "common/devices.h"
#include "common/tensor.h"

namespace jax_ops {

struct Rope {
  Tensor x, positions;  // [T, H, D], [T]
  Tensor frequencies;   // [F]
  Tensor remainders;    // optional float32 [F]: what the frequencies lost when they were rounded
  Tensor out;
  bool backward;  // turns the other way, which is the transpose
};

void Run(const Cpu& cpu, const Rope& op);
void Run(const Cuda& cuda, const Rope& op);

template <class T>
class Angles {
 public:
  explicit Angles(const Rope& op)
      : positions_(op.positions.as<int32_t>()),
        frequencies_(op.frequencies),
        remainders_(op.remainders.as<float>()),
        turns_per_radian_((op.backward ? -0.5 : 0.5) * std::numbers::inv_pi) {}

  // In turns, from -0.5 to 0.5. Whole turns are dropped in float64: at position 100,000, a float32 angle has
  // only two decimals.
  HOST_DEVICE double operator()(int64_t token, int64_t i) const {
    const double frequency = double{frequencies_[i]} + (remainders_ ? remainders_[i] : 0.f);
    const double turns = positions_[token] * turns_per_radian_ * frequency;
    return turns - rint(turns);
  }

 private:
  const int32_t* positions_;
  Weights<T> frequencies_;
  const float* remainders_;
  double turns_per_radian_;
};

}  // namespace jax_ops
