// Attention, as every kernel of the family sees it, forward and backward.
#pragma once

#include "attention/dropout.h"
#include "attention/layout.h"
#include "attention/variant.h"
#include "common/devices.h"

namespace jax_ops {

// [..., heads, head size] as rows with any stride, so that it can be a part of a fused projection.
struct Heads {
  Tensor buffer;
  int first_head;
  int head_size;
  int64_t row_stride;
  bool is_aligned;  // whether every head starts on a multiple of 16 bytes

  Heads() = default;
  explicit Heads(const Tensor& buffer, int first_head = 0)
      : buffer(buffer),
        first_head(first_head),
        head_size(buffer.dim(-1)),
        row_stride(buffer.size(-2)),
        is_aligned(buffer.aligned() && buffer.bytes(-1) % 16 == 0) {}

  template <class T>
  HOST_DEVICE T* at(int64_t row, int head) const {
    return static_cast<T*>(buffer.data) + row * row_stride + int64_t{first_head + head} * head_size;
  }
};

struct Attention {
  Heads q, k, v, out;
  Layout layout;
  int heads, group, head_size;  // `group` query heads share a key/value head
  Variant variant;
  Dropout dropout;
  // If set, receives [query rows, heads]: the natural log of each softmax's denominator, with -inf where that
  // is 0, and in padding.
  float* log_sum_exp = nullptr;

  // On CUDA only.
  Tensor schedule;         // of the queries; see schedule.h
  int* counter = nullptr;  // scratch through which blocks share out the work; heads up to 64 need none
};

void Run(const Cpu& cpu, const Attention& op);
void Run(const Cuda& cuda, const Attention& op);

}  // namespace jax_ops
