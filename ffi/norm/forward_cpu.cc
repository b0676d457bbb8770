#include "norm/norm.h"

#define SIMD_SOURCE "norm/forward_simd.h"
#include "common/simd.h"

namespace jax_ops {

void Run(const Cpu& cpu, const AddNorm& op) { SIMD_CHOOSE(NormalizeSum)(cpu, op); }
void Run(const Cpu& cpu, const Embedding& op) { SIMD_CHOOSE(NormalizeLookups)(cpu, op); }

}  // namespace jax_ops
