// Vector code for the CPU, compiled once for each instruction set and chosen when the program runs:
//
//   #define SIMD_SOURCE "family/kernel_simd.h"  // defines Kernel, with the tools of vector_simd.h
//   #include "common/simd.h"
//   ...
//   SIMD_CHOOSE(Kernel)(cpu, op);
//
// A *_simd.h file is read inside a namespace, so it may include only others of its kind: whatever else it
// needs comes before this header. That also keeps shared inline functions free of instructions that a CPU may
// lack.
#include <algorithm>
#include <cmath>
#include <cstring>
#include <memory>
#include <utility>

#include "common/instruction_set.h"
#include "common/tensor.h"

#ifdef __x86_64__
#define SIMD_PRAGMA(...) _Pragma(#__VA_ARGS__)
#ifdef __clang__
#define SIMD_BEGIN(features) \
  SIMD_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define SIMD_END SIMD_PRAGMA(clang attribute pop)
#else
#define SIMD_BEGIN(features) SIMD_PRAGMA(GCC push_options) SIMD_PRAGMA(GCC target(features))
#define SIMD_END SIMD_PRAGMA(GCC pop_options)
#endif

SIMD_BEGIN("avx2,fma,avx512f,avx512vl,avx512bw,avx512dq")
namespace jax_ops {
namespace {
namespace avx512 {
constexpr int kLanes = 16;
#include "common/vector_simd.h"

#include "common/panel_simd.h"
#include SIMD_SOURCE
}  // namespace avx512
}  // namespace
}  // namespace jax_ops
SIMD_END

SIMD_BEGIN("avx2,fma")
namespace jax_ops {
namespace {
namespace avx2 {
constexpr int kLanes = 8;
#include "common/vector_simd.h"

#include "common/panel_simd.h"
#include SIMD_SOURCE
}  // namespace avx2
}  // namespace
}  // namespace jax_ops
SIMD_END

#define SIMD_CHOOSE(name)                                         \
  (BestInstructionSet() == InstructionSet::kAvx512 ? avx512::name \
   : BestInstructionSet() == InstructionSet::kAvx2 ? avx2::name   \
                                                   : baseline::name)
#else
#define SIMD_CHOOSE(name) baseline::name
#endif

namespace jax_ops {
namespace {
namespace baseline {  // SSE2 or NEON
constexpr int kLanes = 4;
#include "common/vector_simd.h"

#include "common/panel_simd.h"
#include SIMD_SOURCE
}  // namespace baseline
}  // namespace
}  // namespace jax_ops
