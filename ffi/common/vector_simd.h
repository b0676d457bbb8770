// Vectors of kLanes floats, and what the CPU kernels do with them. Read through common/simd.h.

#define SIMD_INLINE [[gnu::always_inline]] inline

using Floats [[gnu::vector_size(4 * kLanes)]] = float;
using Ints [[gnu::vector_size(4 * kLanes)]] = int32_t;
using Words [[gnu::vector_size(4 * kLanes)]] = uint32_t;
using HalfWords [[gnu::vector_size(2 * kLanes)]] = uint16_t;

SIMD_INLINE Floats Splat(float value) { return value - Floats{}; }
SIMD_INLINE Floats Max(Floats a, Floats b) { return a > b ? a : b; }  // b if either is NaN
SIMD_INLINE Floats Min(Floats a, Floats b) { return a < b ? a : b; }
SIMD_INLINE Floats Abs(Floats x) { return Floats(Ints(x) & 0x7fffffff); }

SIMD_INLINE Ints LaneNumbers() {
  Ints numbers = {};
  for (int lane = 0; lane < kLanes; ++lane) numbers[lane] = lane;
  return numbers;
}

SIMD_INLINE float Sum(Floats x) {
  float sum = 0;
  for (int lane = 0; lane < kLanes; ++lane) sum += x[lane];
  return sum;
}

template <class T>
SIMD_INLINE Floats Load(const T* from) {
  if constexpr (std::is_same_v<T, float>) {
    Floats values;
    std::memcpy(&values, from, sizeof values);
    return values;
  } else {
    HalfWords halves;
    std::memcpy(&halves, from, sizeof halves);
    const Words bits = __builtin_convertvector(halves, Words);
    if constexpr (std::is_same_v<T, BFloat16>) return Floats(bits << 16);
    const Ints magnitude = Ints(bits & 0x7fff);
    const Ints subnormal = Ints(__builtin_convertvector(magnitude, Floats) * 0x1p-24f);
    const Ints normal = (magnitude << 13) + (magnitude >= 0x7c00 ? 224 << 23 : 112 << 23);
    return Floats(Words(magnitude < 0x400 ? subnormal : normal) | (bits & 0x8000) << 16);
  }
}

template <class T>
SIMD_INLINE void Store(T* to, Floats values) {
  if constexpr (std::is_same_v<T, float>) {
    std::memcpy(to, &values, sizeof values);
  } else {
    for (int lane = 0; lane < kLanes; ++lane) to[lane] = T(values[lane]);
  }
}

// These two touch only the first `count` elements, which may be any number; other lanes load as zero.
template <class T>
SIMD_INLINE Floats Load(const T* from, int64_t count) {
  if (count >= kLanes) [[likely]]
    return Load(from);
  T part[kLanes] = {};
  if (count > 0) std::memcpy(part, from, count * sizeof(T));
  return Load(part);
}

template <class T>
SIMD_INLINE void Store(T* to, Floats values, int64_t count) {
  if (count >= kLanes) [[likely]]
    return Store(to, values);
  T part[kLanes];
  Store(part, values);
  if (count > 0) std::memcpy(to, part, count * sizeof(T));
}

// Fills whole vectors of `to`, with zeros after the first `count` floats.
template <class T>
void Widen(const T* from, int64_t count, float* to) {
  for (int64_t i = 0; i < count; i += kLanes) Store(to + i, Load(from + i, count - i));
}

// The way back: writes just `count` elements.
template <class T>
[[gnu::noinline]] void Narrow(const float* from, int64_t count, T* to) {
  for (int64_t i = 0; i < count; i += kLanes) Store(to + i, Load(from + i), count - i);
}

constexpr int64_t WholeVectors(int64_t count) { return CeilDiv(count, kLanes) * kLanes; }

// Uninitialised floats that start on a cache line.
class Scratch {
 public:
  explicit Scratch(int64_t count) : lines_(new Line[CeilDiv(count, 16)]) {}
  operator float*() const { return reinterpret_cast<float*>(lines_.get()); }

 private:
  struct alignas(64) Line {
    float values[16];
  };
  std::unique_ptr<Line[]> lines_;
};

// A copy of a float tensor of any type.
inline Scratch Widened(const Tensor& tensor) {
  Scratch floats(tensor.size());
  DispatchFloat(tensor, [&]<class T> { Widen(tensor.as<T>(), tensor.size(), floats); });
  return floats;
}

// The polynomial with these coefficients, the constant one first.
template <class... Rest>
SIMD_INLINE Floats Polynomial([[maybe_unused]] Floats x, float first, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) {
    return Splat(first);
  } else {
    return Polynomial(x, rest...) * x + first;
  }
}

// e^x for x <= 0, within 2 ulp. Results below the normal floats are 0.
SIMD_INLINE Floats Exp(Floats x) {
  constexpr float kRounder = 0x1.8p23f + 127;  // adding it leaves a biased exponent in the low bits
  const Floats shifted = x * 1.44269504f + kRounder, twos = shifted - kRounder;
  const Floats rest = x - twos * 0.693359375f + twos * 2.12194440e-4f;  // ln 2 in two parts
  const Floats power =
      Polynomial(rest, 1.f, 1.f, 0.49999994f, 0.16666521f, 0.04166839f, 0.00836871f, 0.00138146f);
  return x < -87.3f ? 0 : power * Floats(Words(shifted) << 23);
}

// Near 0 the quotient would lose its digits, so a polynomial serves there (that of Cephes).
SIMD_INLINE Floats Tanh(Floats x) {
  const Floats square = x * x, decay = Exp(-2 * Abs(x)), far = (1 - decay) / (1 + decay);
  const Floats series =
      Polynomial(square, -3.33332819e-1f, 1.33314422e-1f, -5.37397156e-2f, 2.06390888e-2f, -5.70498873e-3f);
  return Abs(x) < 0.625f ? x + x * square * series : x < 0 ? -far : far;
}

template <int kBlock, int... kLane>
SIMD_INLINE void SwapBlocks(Floats& upper, Floats& lower, std::integer_sequence<int, kLane...>) {
  const Floats a = upper, b = lower;
  upper = __builtin_shufflevector(a, b, (kLane & kBlock ? kLanes + kLane - kBlock : kLane)...);
  lower = __builtin_shufflevector(a, b, (kLane & kBlock ? kLanes + kLane : kLane + kBlock)...);
}

// Swaps the two off-diagonal blocks of each 2 kBlock by 2 kBlock square, and so on down to single lanes.
template <int kBlock = kLanes / 2>
SIMD_INLINE void Transpose(Floats (&rows)[kLanes]) {
#pragma GCC unroll 16
  for (int i = 0; i < kLanes; ++i) {
    if (!(i & kBlock))
      SwapBlocks<kBlock>(rows[i], rows[i | kBlock], std::make_integer_sequence<int, kLanes>());
  }
  if constexpr (kBlock > 1) Transpose<kBlock / 2>(rows);
}
