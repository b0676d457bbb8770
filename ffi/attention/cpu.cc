#include <vector>

#include "attention/problem.h"
#include "attention/spans.h"

#define SIMD_SOURCE "attention/forward_simd.h"
#include "common/simd.h"

namespace jax_ops {
namespace {

void ClearPadding(const Cpu& cpu, const Attention& op, const Extent& queries) {
  const int64_t first = queries.start + queries.length, rows = queries.padding;
  if (rows == 0) return;
  const int64_t row_bytes = op.out.row_stride * op.out.buffer.element_bytes;
  cpu.Fill(static_cast<char*>(op.out.buffer.data) + first * row_bytes, 0, rows * row_bytes);
  if (op.log_sum_exp) std::fill_n(op.log_sum_exp + first * op.heads, rows * op.heads, -INFINITY);
}

}  // namespace

void Run(const Cpu& cpu, const Attention& op) {
  const std::vector<Span> spans = ListSpans(op.layout);
  for (const Span& span : spans) ClearPadding(cpu, op, span.queries);
  SIMD_CHOOSE(AttendSpans)(cpu, op, spans);
}

}  // namespace jax_ops
