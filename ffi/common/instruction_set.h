// Which vector instructions the CPU kernels use.
#pragma once

#include <cstdlib>
#include <string_view>

namespace jax_ops {

enum class InstructionSet { kBaseline, kAvx2, kAvx512 };

// The widest that this CPU has. Tests reach the others by setting JAX_OPS_CPU_LIMIT to "avx2" or "baseline".
inline InstructionSet BestInstructionSet() {
  static const InstructionSet best = [] {
#ifdef __x86_64__
    const char* setting = std::getenv("JAX_OPS_CPU_LIMIT");
    const std::string_view limit = setting ? setting : "";
    if (limit != "baseline" && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
      const bool has_avx512 = __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512bw") &&
                              __builtin_cpu_supports("avx512dq");
      return has_avx512 && limit != "avx2" ? InstructionSet::kAvx512 : InstructionSet::kAvx2;
    }
#endif
    return InstructionSet::kBaseline;
  }();
  return best;
}

}  // namespace jax_ops
