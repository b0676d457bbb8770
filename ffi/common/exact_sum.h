// A sum of floats that any number of threads may add to, with the same bits whatever their order.
//
// Float atomics would round after each term. Here a term is an integer, added to the bin of its exponent.
#pragma once

#include <atomic>
#include <cmath>

#include "common/floats.h"

namespace jax_ops {

// Starts as zero bytes, and takes up to 2^31 terms. A term of 2^121 or more, or a NaN, makes the sum NaN.
class ExactSum {
 public:
  HOST_DEVICE void Add(float term) {
    if (term == 0) return;
    const auto bits = std::bit_cast<uint32_t>(term);
    const int exponent = bits >> 23 & 0xff, bin = exponent / kExponentsToABin;
    const int64_t mantissa = exponent == 0 ? (bits & 0x7fffff) * 2 : (bits & 0x7fffff) | 0x800000;
    const int64_t magnitude = mantissa << exponent % kExponentsToABin;
    const int64_t amount = bin == kOverflow ? 1 : term < 0 ? -magnitude : magnitude;
#ifdef __CUDA_ARCH__
    atomicAdd(reinterpret_cast<unsigned long long*>(bins_ + bin), amount);
#else
    std::atomic_ref(bins_[bin]).fetch_add(amount, std::memory_order_relaxed);
#endif
  }

  HOST_DEVICE float value() const {
    double sum = 0, unit = 0x1p-150;
    for (int bin = 0; bin < kOverflow; ++bin, unit *= 1 << kExponentsToABin) sum += bins_[bin] * unit;
    return bins_[kOverflow] ? NAN : static_cast<float>(sum);
  }

 private:
  static constexpr int kExponentsToABin = 8, kOverflow = 256 / kExponentsToABin - 1;
  int64_t bins_[kOverflow + 1];
};

}  // namespace jax_ops
