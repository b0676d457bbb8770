// A hash table with open addressing, whose slots hold row numbers. The hash only says where to start: a row
// joins a slot after comparing all its tokens with the occupant's. A slot only ever passes to an equal,
// earlier row, so the result does not depend on the order in which rows arrive.
#include "common/loops.h"
#include "gpt/equal_rows.h"

namespace jax_ops {
namespace {

constexpr int kThreads = 128;
constexpr uint32_t kEmpty = ~0u;

__device__ uint32_t Mix(uint32_t bits) {
  bits = (bits ^ bits >> 16) * 0x9e3779b1u;
  bits = (bits ^ bits >> 15) * 0x85ebca77u;
  return bits ^ bits >> 13;
}

// A warp to a row. Leaves each row's slot in `slot_of`.
__global__ void __launch_bounds__(kThreads)
    Insert(TokenRows rows, uint32_t* table, uint32_t slots, int32_t* slot_of) {
  const int64_t row = GlobalThread() / 32;
  if (row >= rows.count) return;
  const int lane = threadIdx.x % 32;
  const int32_t* tokens = rows.tokens(row);
  const int64_t length = rows.length(row);

  uint32_t hash = 0;
#pragma unroll 16
  for (int64_t i = lane; i < length; i += 32)
    hash += Mix(tokens[i] + static_cast<uint32_t>(i + 1) * 0xc2b2ae3du);
  for (uint32_t slot = __reduce_add_sync(~0u, hash) % slots;; slot = (slot + 1) % slots) {
    const uint32_t occupant = __shfl_sync(~0u, lane == 0 ? atomicCAS(table + slot, kEmpty, row) : 0, 0);
    if (occupant != kEmpty) {
      if (rows.length(occupant) != length) continue;
      int32_t difference = 0;
#pragma unroll 16
      for (int64_t i = lane; i < length; i += 32) difference |= tokens[i] ^ rows.tokens(occupant)[i];
      if (__any_sync(~0u, difference)) continue;
    }
    if (lane == 0) {
      atomicMin(table + slot, row);
      slot_of[row] = slot;
    }
    return;
  }
}

}  // namespace

void Run(const Cuda& cuda, const EqualRows& op) {
  auto* table = static_cast<uint32_t*>(op.workspace.data);
  const int64_t slots = op.workspace.bytes() / sizeof(uint32_t);
  Require(op.rows.count < slots && slots < int64_t{1} << 31, "the hash table does not fit the rows");
  int32_t* out = op.first_equal;
  cuda.Fill(table, 0xff, op.workspace.bytes());
  Launch(cuda, Insert, {CeilDiv(op.rows.count * 32, kThreads), kThreads}, op.rows, table, slots, out);
  ForEach(cuda, op.rows.count, [=] __device__(int64_t row) { out[row] = table[out[row]]; });
}

}  // namespace jax_ops
