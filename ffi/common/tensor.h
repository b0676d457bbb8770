// A view of one dense, row-major XLA buffer, and dispatch on its element type.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <stdexcept>
#include <string>
#include <type_traits>

#include "common/floats.h"

namespace jax_ops {

// Any exception that leaves a handler reaches Python as that op's error.
inline void Require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

template <class T, class U>
HOST_DEVICE constexpr T CeilDiv(T a, U b) {
  return (a + b - 1) / b;
}

// Unlike std::clamp, this is defined when high < low (the result is low), as wrong offsets can make it.
template <class T>
HOST_DEVICE constexpr T Clamp(T value, std::type_identity_t<T> low, std::type_identity_t<T> high) {
  value = value < high ? value : high;
  return value > low ? value : low;
}

enum class Type { kFloat32, kFloat16, kBFloat16, kOtherFloat, kInt32, kBool, kOther, kFloat8 };

struct Tensor {
  void* data = nullptr;
  Type type = Type::kOther;
  int element_bytes = 0;
  std::span<const int64_t> shape;

  // False for an optional operand that was not given.
  explicit operator bool() const { return element_bytes != 0; }

  int rank() const { return static_cast<int>(shape.size()); }
  int64_t dim(int axis) const {
    Require(-rank() <= axis && axis < rank(), "a buffer has too few axes");
    return shape[axis < 0 ? axis + rank() : axis];
  }
  // The number of elements in axes [first, last); negative axes count from the end.
  int64_t size(int first, int last) const {
    int64_t count = 1;
    for (int axis = first < 0 ? first + rank() : first; axis < (last < 0 ? last + rank() : last); ++axis) {
      count *= dim(axis);
    }
    return count;
  }
  int64_t size(int first = 0) const { return size(first, rank()); }
  int64_t bytes(int first = 0) const { return size(first) * element_bytes; }
  bool aligned(int to = 16) const { return reinterpret_cast<uintptr_t>(data) % to == 0; }

  template <class T>
  T* as() const {
    Require(!*this || sizeof(T) == element_bytes, "a buffer has the wrong element type");
    return static_cast<T*>(data);
  }
};

// Calls body.template operator()<T>() with the C++ type of a float tensor: DispatchFloat(x, [&]<class T>
// {...}).
template <class Body>
void DispatchHalf(const Tensor& tensor, Body body) {
  if (tensor.type == Type::kFloat16) return body.template operator()<Float16>();
  Require(tensor.type == Type::kBFloat16, "a buffer is not of a supported float type");
  body.template operator()<BFloat16>();
}

template <class Body>
void DispatchFloat(const Tensor& tensor, Body body) {
  tensor.type == Type::kFloat32 ? body.template operator()<float>() : DispatchHalf(tensor, body);
}

// Calls body.template operator()<k>() for the first k of kChoices that is at least `value`.
template <int... kChoices, class Body>
bool DispatchAtLeast(int64_t value, Body body) {
  return ((value <= kChoices && (body.template operator()<kChoices>(), true)) || ...);
}

// Norm weights and slopes are either T or float. A branch that all threads take alike costs less than
// compiling every kernel twice.
template <class T>
struct Weights {
  const void* data = nullptr;
  bool is_float = false;

  Weights() = default;
  explicit Weights(const Tensor& tensor) : data(tensor.data), is_float(tensor.type == Type::kFloat32) {}
  HOST_DEVICE explicit operator bool() const { return data != nullptr; }
  HOST_DEVICE float operator[](int64_t i) const {
    return is_float ? static_cast<const float*>(data)[i] : static_cast<float>(static_cast<const T*>(data)[i]);
  }
};

}  // namespace jax_ops
