// One member of each list op, as plain pointers and sizes. A kernel takes a vector of them.
#pragma once

#include <vector>

#include "common/devices.h"
#include "common/tensor.h"

namespace jax_ops {

// Copies `rows` runs of `width` bytes.
struct CopyMember {
  const char* from;
  char* to;
  int64_t rows, width, from_stride, to_stride;
  // If set, each run lands `*start` steps into its row of `to`, and is cut where that row ends.
  const int32_t* start = nullptr;
  int64_t step = 0;

  struct Window {
    int64_t offset, width;
  };
  HOST_DEVICE Window window() const {
    if (!start) return {0, width};
    const int64_t offset = *start < 0 ? to_stride : Clamp<int64_t>(*start * step, 0, to_stride);
    return {offset, Clamp<int64_t>(to_stride - offset, 0, width)};
  }
};

struct CopyList {
  std::vector<CopyMember> members;
};

// Moves whole[rows, parts, width bytes] to its parts, or back.
struct Interleaving {
  char* whole;
  std::vector<char*> parts;
  int64_t rows, width;
  bool splits;

  CopyList AsCopies() const {
    CopyList copies;
    const int64_t stride = std::ssize(parts) * width;
    for (char* place = whole; char* part : parts) {
      copies.members.push_back(splits ? CopyMember{place, part, rows, width, stride, width}
                                      : CopyMember{part, place, rows, width, width, stride});
      place += width;
    }
    return copies;
  }
};

// The members of a float op, and one of their arrays to give the type.
template <class Member>
struct FloatList {
  Tensor like;
  const float* factor = nullptr;  // for the ops that scale their results
  std::vector<Member> members;
};

struct ScaleMember {
  const void* x;
  void* out;
  int64_t count;
};

// x[outer, length, inner]. A line is one of its outer * inner runs along the middle axis.
struct SoftmaxMember {
  const void* x;
  void* out;
  int64_t lines, length, inner;

  HOST_DEVICE int64_t LineStart(int64_t line) const { return line / inner * length * inner + line % inner; }
};

// x[batch, rows, depth] times y[batch, depth, columns], or times y[batch, columns, depth] transposed.
struct MatmulMember {
  const void *x, *y;
  void* out;
  int batch, rows, columns, depth;
  bool transposed;
};

// The query heads of a group follow one another, so they are taken as one head of `rows` = group * `queries`
// rows.
struct AttentionMember {
  const void *q, *k, *v, *mask;
  void* out;
  int heads, rows, queries, keys, key_size, value_size;
  int mask_bytes;  // of one element: 1 for bool, or the float type's size
  float scale;

  // Whether an element of a mask, read as bits, is anything but zero or minus zero.
  template <class Bits>
  HOST_DEVICE static bool IsSet(Bits bits) {
    return static_cast<Bits>(bits << 1) != 0;
  }

  HOST_DEVICE bool Hides(int64_t row, int64_t key) const {
    if (!mask) return false;
    const int64_t at = static_cast<int>(row) % queries * int64_t{keys} + key;
    return mask_bytes == 1   ? IsSet(static_cast<const uint8_t*>(mask)[at])
           : mask_bytes == 2 ? IsSet(static_cast<const uint16_t*>(mask)[at])
                             : IsSet(static_cast<const uint32_t*>(mask)[at]);
  }
};

void Run(const Cpu& cpu, const CopyList& op);
void Run(const Cuda& cuda, const CopyList& op);
void Run(const Cpu& cpu, const Interleaving& op);
void Run(const Cuda& cuda, const Interleaving& op);
void Run(const Cpu& cpu, const FloatList<ScaleMember>& op);
void Run(const Cuda& cuda, const FloatList<ScaleMember>& op);
void Run(const Cpu& cpu, const FloatList<SoftmaxMember>& op);
void Run(const Cuda& cuda, const FloatList<SoftmaxMember>& op);
void Run(const Cpu& cpu, const FloatList<MatmulMember>& op);
void Run(const Cuda& cuda, const FloatList<MatmulMember>& op);
void Run(const Cpu& cpu, const FloatList<AttentionMember>& op);
void Run(const Cuda& cuda, const FloatList<AttentionMember>& op);

}  // namespace jax_ops
