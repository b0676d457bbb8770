// Packed attention, as every kernel of the family sees it, forward and backward.
#pragma once

#include "common/devices.h"
#include "common/offsets.h"

namespace jax_ops {

// [rows, heads, head size] with any row stride, so that it can be a part of a fused projection.
struct Heads {
  Tensor buffer;
  int first_head;

  HOST_DEVICE int64_t row_stride() const { return heads_in_buffer * head_size; }
  template <class T>
  HOST_DEVICE T* at(int64_t row, int head) const {
    return static_cast<T*>(buffer.data) + row * row_stride() + int64_t{first_head + head} * head_size;
  }

  Heads() = default;
  explicit Heads(const Tensor& buffer, int first_head = 0)
      : buffer(buffer), first_head(first_head), heads_in_buffer(buffer.dim(1)), head_size(buffer.dim(2)) {}

  int64_t heads_in_buffer;
  int head_size;
};

// The mask is a hash of the head's seed, the packed query row and the key's position in its sequence, so that
// the backward pass and the jnp reference (dropout_keeps) can make it again in any order.
struct Dropout {
  const uint32_t* seeds = nullptr;
  uint32_t threshold = 0;
  float boost = 1;  // what the survivors are multiplied by

  Dropout() = default;
  Dropout(const Tensor& seeds, double rate)
      : seeds(seeds.as<uint32_t>()),
        threshold(static_cast<uint32_t>(rate * (1 << 24))),
        boost(1 / (1 - rate)) {}

  HOST_DEVICE explicit operator bool() const { return seeds != nullptr; }
  HOST_DEVICE uint32_t RowSeed(int head, int64_t row) const { return Mix(seeds[head] ^ Mix(row)); }
  HOST_DEVICE bool Keeps(uint32_t row_seed, int key) const {
    return Mix(row_seed + key * 0x9e3779b9u) >> 8 >= threshold;
  }

 private:
  HOST_DEVICE static uint32_t Mix(uint32_t x) {
    x = (x ^ x >> 16) * 0x7feb352du;
    x = (x ^ x >> 15) * 0x846ca68bu;
    return x ^ x >> 16;
  }
};

struct Attention {
  Heads q, k, v, out;
  Offsets queries, keys;
  int heads, group, head_size;  // `group` query heads share a key/value head
  float scale;
  bool causal;
  Tensor slopes;
  Dropout dropout;
  // If set, receives [heads, query rows]: the natural log of each softmax's denominator, with -inf where a
  // query sees no key. Spare rows hold -inf too.
  float* log_sum_exp = nullptr;
  Tensor schedule;  // on CUDA; see schedule.h
};

void Run(const Cpu& cpu, const Attention& op);
void Run(const Cuda& cuda, const Attention& op);

}  // namespace jax_ops
