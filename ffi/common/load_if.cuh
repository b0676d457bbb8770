// A load that makes no branch, so that a thread can issue many before it waits for the first.
#pragma once

#include "common/pack.cuh"

namespace jax_ops {

// kCount 16-bit values, or zeros without touching memory. One value comes as a pair with a zero.
template <int kCount, bool kEvictFirst = false, class T>
__device__ inline Pack<T, std::max(kCount, 2)> LoadIf(bool real, const T* from) {
  Pack<T, std::max(kCount, 2)> pack = {};
  uint32_t* to = pack.parts;
#define JAX_OPS_LOAD_IF(condition, load, ...)                                            \
  asm volatile("{.reg .pred p; setp.ne.b32 p, " condition ", 0; @p ld.global." load ";}" \
               : __VA_ARGS__                                                             \
               : "l"(from), "r"(int{real})                                               \
               : "memory")
  if constexpr (kCount == 8 && kEvictFirst) {
    JAX_OPS_LOAD_IF("%5", "cs.v4.b32 {%0, %1, %2, %3}, [%4]", "+r"(to[0]), "+r"(to[1]), "+r"(to[2]),
                    "+r"(to[3]));
  } else if constexpr (kCount == 8) {
    JAX_OPS_LOAD_IF("%5", "L1::no_allocate.v4.b32 {%0, %1, %2, %3}, [%4]", "+r"(to[0]), "+r"(to[1]),
                    "+r"(to[2]), "+r"(to[3]));
  } else if constexpr (kCount == 4) {
    JAX_OPS_LOAD_IF("%3", "L1::no_allocate.v2.b32 {%0, %1}, [%2]", "+r"(to[0]), "+r"(to[1]));
  } else {
    static_assert(kCount == 1);
    JAX_OPS_LOAD_IF("%2", "u16 %0, [%1]", "+r"(to[0]));
  }
#undef JAX_OPS_LOAD_IF
  return pack;
}

}  // namespace jax_ops
