// The offsets of a packed array, read so that wrong values never lead outside it.
#pragma once

#include "common/tensor.h"

namespace jax_ops {

struct Sequence {
  int64_t start;
  int length;
};

struct Offsets {
  const int32_t* data = nullptr;
  int batch = 0;
  int64_t capacity = 0;  // rows of the packed array

  Offsets() = default;
  Offsets(const Tensor& offsets, int64_t rows)
      : data(offsets.as<int32_t>()), batch(static_cast<int>(offsets.size() - 1)), capacity(rows) {}

  HOST_DEVICE int64_t at(int i) const { return Clamp<int64_t>(data[i], 0, capacity); }
  // The first spare row.
  HOST_DEVICE int64_t total() const { return at(batch); }

  HOST_DEVICE Sequence operator[](int b) const {
    const int64_t start = at(b);
    return {start, static_cast<int>(Clamp(at(b + 1), start, capacity) - start)};
  }

  // The sequence that holds `row`, or `batch` for a spare row.
  HOST_DEVICE int Find(int64_t row) const {
    int low = 0, high = batch;
    while (low < high) {
      const int middle = low + (high - low) / 2;
      if (data[middle + 1] <= row) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    return low;
  }
};

}  // namespace jax_ops
