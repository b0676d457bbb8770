#include <vector>

#include "attention/problem.h"

#define SIMD_SOURCE "attention/packed_simd.h"
#include "common/simd.h"

namespace jax_ops {
namespace {

void ClearRows(const Cpu& cpu, const Attention& op, int64_t begin, int64_t end) {
  const Tensor& out = op.out.buffer;
  cpu.Fill(static_cast<char*>(out.data) + begin * out.bytes(1), 0, (end - begin) * out.bytes(1));
  for (int head = 0; op.log_sum_exp && head < op.heads; ++head) {
    std::fill_n(op.log_sum_exp + head * op.queries.capacity + begin, end - begin, -INFINITY);
  }
}

}  // namespace

void Run(const Cpu& cpu, const Attention& op) {
  ClearRows(cpu, op, 0, op.queries.at(0));  // no rows, unless the offsets are wrong
  ClearRows(cpu, op, op.queries.total(), op.queries.capacity);
  SIMD_CHOOSE(AttendPacked)(cpu, op);
}

}  // namespace jax_ops
