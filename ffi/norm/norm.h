// Layer norms and RMS norms over the last axis, of a sum of rows.
#pragma once

#include <cmath>
#include <string_view>

#include "common/devices.h"
#include "common/dropout.h"
#include "common/tensor.h"

namespace jax_ops {

// A layer norm subtracts the row's mean first, and an RMS norm does not.
enum class NormKind { kLayer, kRms };

inline NormKind NormKindNamed(std::string_view name) {
  Require(name == "layer" || name == "rms", "unknown kind of norm");
  return name == "layer" ? NormKind::kLayer : NormKind::kRms;
}

struct Norm {
  Tensor weight, bias, out;  // the bias is optional
  float epsilon;
  NormKind kind = NormKind::kLayer;
  Tensor sum;  // an optional second result: the rows before the norm
  // Optional, on CUDA: the rows before the weight, times Float8Gain. With it, `weight` and `out` are
  // optional.
  Tensor narrow;
};

// No element of a normalised row exceeds the root of its width, so this fills float8's range and never clips.
inline float Float8Gain(int64_t width) { return Float8::kLargest / std::sqrt(static_cast<float>(width)); }

// Of the input, before the residual is added.
struct InputDropout {
  Tensor row_seeds;  // optional
  double rate = 0;
};

struct AddNorm {
  Tensor input, residual;  // the residual is optional
  Norm norm;
  InputDropout dropout;
};

struct Embedding {
  Tensor tables[3], ids[3];
  Norm norm;
};

void Run(const Cpu& cpu, const AddNorm& op);
void Run(const Cuda& cuda, const AddNorm& op);
void Run(const Cpu& cpu, const Embedding& op);
void Run(const Cuda& cuda, const Embedding& op);

struct RowMask {
  bool drops = false;
  uint32_t seed = 0;
  DropoutHash hash;

  HOST_DEVICE float operator()(float value, int64_t column) const {
    return !drops ? value : hash.Keeps(seed, column) ? value * hash.boost : 0;
  }
};

// The rows that add up to one row of a norm's input.
template <class T, int kMost>
struct Terms {
  const T* rows[kMost];
  int count;     // 0 for a bad id: the result is a row of NaN
  RowMask mask;  // of the first row

  HOST_DEVICE float operator[](int64_t column) const {
    float sum = count ? mask(rows[0][column], column) : NAN;
    for (int i = 1; i < kMost; ++i) {
      if (i < count) sum += rows[i][column];
    }
    return sum;
  }
};

template <class T>
struct AddNormRows {
  static constexpr int kTerms = 2;
  const T *input, *residual;
  int64_t width;
  const uint32_t* seeds;
  DropoutHash hash;

  AddNormRows(const Tensor& input, const Tensor& residual, const InputDropout& dropout)
      : input(input.as<T>()),
        residual(residual.as<T>()),
        width(input.dim(-1)),
        seeds(dropout.row_seeds.as<uint32_t>()),
        hash(dropout.rate) {}
  HOST_DEVICE Terms<T, kTerms> operator()(int64_t row) const {
    return {.rows = {input + row * width, residual ? residual + row * width : nullptr},
            .count = residual ? 2 : 1,
            .mask = {seeds != nullptr, seeds ? seeds[row] : 0, hash}};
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
    Terms<T, kTerms> terms{{}, kTerms};
    for (int i = 0; i < kTerms; ++i) {
      const int64_t id = ids[i][row];
      if (id < 0 || id >= heights[i]) terms.count = 0;
      terms.rows[i] = tables[i] + id * width;
    }
    return terms;
  }
};

}  // namespace jax_ops
