// What stands between a block's projection and its attention: an RMS norm of each query and key head, and
// then RoPE. Either is optional. For a prefill, the same pass puts the keys and values in their pages.
#pragma once

#include "common/devices.h"
#include "common/tensor.h"

namespace jax_ops {

struct PrepareHeads {
  Tensor qkv, out;                  // [T, N, D]; they may be one buffer, and then the values are not touched
  Tensor query_weight, key_weight;  // [D]
  Tensor rotation;                  // float32 [T, 2, D / 2]: the cosines and the sines
  int64_t queries, keys;            // the first heads, and the next
  float epsilon;
  // With `slots` [T], `out` gets only the queries. A token whose slot lies outside the pages is not cached.
  Tensor slots, key_pages, value_pages;
};

// Where the heads go.
template <class T>
class HeadTargets {
 public:
  explicit HeadTargets(const PrepareHeads& op)
      : out_(op.out.as<T>()),
        key_pages_(op.key_pages.as<T>()),
        value_pages_(op.value_pages.as<T>()),
        slots_(op.slots.as<int32_t>()),
        slot_count_(op.slots ? op.key_pages.size(0, 2) : 0),
        out_heads_(op.out.dim(1)),
        kv_heads_(op.keys),
        size_(op.out.dim(2)) {}

  HOST_DEVICE int Slot(int64_t token) const { return slots_ ? slots_[token] : -1; }

  // Null for nowhere.
  HOST_DEVICE T* Of(int64_t token, int slot, int head) const {
    if (head < out_heads_) return out_ + (token * out_heads_ + head) * size_;
    if (slot < 0 || slot >= slot_count_) return nullptr;
    const bool is_key = head < out_heads_ + kv_heads_;
    const int kv_head = head - out_heads_ - (is_key ? 0 : kv_heads_);
    return (is_key ? key_pages_ : value_pages_) + (int64_t{slot} * kv_heads_ + kv_head) * size_;
  }

 private:
  T *out_, *key_pages_, *value_pages_;
  const int32_t* slots_;
  int64_t slot_count_;
  int out_heads_, kv_heads_, size_;
};

void Run(const Cpu& cpu, const PrepareHeads& op);
void Run(const Cuda& cuda, const PrepareHeads& op);

}  // namespace jax_ops
