// Global memory accesses that say what L1 should keep. Beside a block that takes all shared memory, it holds
// about 20 KB.
#pragma once

namespace jax_ops {

// For a small table that no running kernel writes.
__device__ inline float LoadAndKeep(const float* from) {
  float value;
  asm("ld.global.nc.L1::evict_last.f32 %0, [%1];" : "=f"(value) : "l"(from));
  return value;
}

// For results, which would push such tables out.
__device__ inline void StorePastL1(void* to, uint4 value) {
  asm volatile("st.global.L1::no_allocate.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(to), "r"(value.x),
               "r"(value.y), "r"(value.z), "r"(value.w));
}

}  // namespace jax_ops
