#include "gemm/linear.h"
#include "norm/norm.h"

#define SIMD_SOURCE "gemm/linear_simd.h"
#include "common/simd.h"

namespace jax_ops {

void Run(const Cpu& cpu, const Linear& op) { SIMD_CHOOSE(ApplyLinear)(cpu, op); }

}  // namespace jax_ops
