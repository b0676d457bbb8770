// Layer norms over the last axis, of a sum of rows.
#pragma once

#include <cmath>

#include "common/devices.h"
#include "common/tensor.h"

namespace jax_ops {

struct Norm {
  Tensor weight, bias, out;
  float epsilon;
};

struct AddNorm {
  Tensor input, residual;
  Norm norm;
};

struct Embedding {
  Tensor tables[3], ids[3];
  Norm norm;
};

void Run(const Cpu& cpu, const AddNorm& op);
void Run(const Cuda& cuda, const AddNorm& op);
void Run(const Cpu& cpu, const Embedding& op);
void Run(const Cuda& cuda, const Embedding& op);

// The rows that add up to one row of a norm's input.
template <class T, int kCount>
struct Terms {
  const T* rows[kCount];
  bool valid;  // false for a bad id: the result is a row of NaN

  HOST_DEVICE float operator[](int64_t column) const {
    float sum = valid ? 0.f : NAN;
    for (int i = 0; valid && i < kCount; ++i) sum += rows[i][column];
    return sum;
  }
};

template <class T>
struct AddNormRows {
  static constexpr int kTerms = 2;
  const T *input, *residual;
  int64_t width;

  AddNormRows(const Tensor& input, const Tensor& residual)
      : input(input.as<T>()), residual(residual.as<T>()), width(input.dim(-1)) {}
  HOST_DEVICE Terms<T, kTerms> operator()(int64_t row) const {
    return {{input + row * width, residual + row * width}, true};
  }
};

template <class T>
struct EmbeddingRows {
  static constexpr int kTerms = 3;
  const T* tables[kTerms];
  const int32_t* ids[kTerms];
  int64_t heights[kTerms], width;

  EmbeddingRows(const Tensor (&table_buffers)[kTerms], const Tensor (&id_buffers)[kTerms])
      : width(table_buffers[0].dim(1)) {
    for (int i = 0; i < kTerms; ++i) {
      tables[i] = table_buffers[i].template as<T>();
      ids[i] = id_buffers[i].template as<int32_t>();
      heights[i] = table_buffers[i].dim(0);
    }
  }
  HOST_DEVICE Terms<T, kTerms> operator()(int64_t row) const {
    Terms<T, kTerms> terms{{}, true};
    for (int i = 0; i < kTerms; ++i) {
      const int64_t id = ids[i][row];
      terms.valid &= 0 <= id && id < heights[i];
      terms.rows[i] = tables[i] + id * width;
    }
    return terms;
  }
};

}  // namespace jax_ops
