#include <utility>
#include <vector>

#include "attention/backward.h"
#include "attention/spans.h"

#define SIMD_SOURCE "attention/backward_simd.h"
#include "common/simd.h"

namespace jax_ops {

void Run(const Cpu& cpu, const AttentionBackward& op) {
  for (const Heads& result : {op.d_q, op.d_k, op.d_v}) cpu.Fill(result.buffer.data, 0, result.buffer.bytes());
  const int64_t table_entries = int64_t{op.heads} * op.d_tables.columns;
  cpu.Fill(op.d_tables.sums, 0, table_entries * sizeof(ExactSum));

  const std::vector<Span> spans = ListSpans(op.layout);
  const int key_heads = op.heads / op.group;
  cpu.ParallelFor(std::ssize(spans) * key_heads, 1, [&](int64_t task, int64_t) {
    const Span& span = spans[task / key_heads];
    if (span.queries.length > 0) SIMD_CHOOSE(DifferentiateHead)(op, span, task % key_heads);
  });
  for (int64_t i = 0; i < table_entries; ++i) op.d_tables.results[i] = op.d_tables.sums[i].value();
}

}  // namespace jax_ops
