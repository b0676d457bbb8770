#include <vector>

#include "attention/backward.h"

#define SIMD_SOURCE "attention/backward_simd.h"
#include "common/simd.h"

namespace jax_ops {

void Run(const Cpu& cpu, const AttentionBackward& op) {
  for (const Heads& result : {op.d_q, op.d_k, op.d_v}) cpu.Fill(result.buffer.data, 0, result.buffer.bytes());
  cpu.Fill(op.slope_terms, 0, op.heads * op.queries.capacity * sizeof(float));
  const int key_heads = op.heads / op.group;
  cpu.ParallelFor(int64_t{op.queries.batch} * key_heads, 1, [&](int64_t task, int64_t) {
    SIMD_CHOOSE(DifferentiateHead)(op, task / key_heads, task % key_heads);
  });
}

}  // namespace jax_ops
