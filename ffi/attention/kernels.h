// The CUDA kernels of attention. dispatch.cu chooses among them.
#pragma once

#include "attention/backward.h"
#include "attention/schedule.h"

namespace jax_ops {

// Any type and head size, in float32 arithmetic.
void AttendExactly(const Cuda& cuda, const Attention& op);
void DifferentiateExactly(const Cuda& cuda, const AttentionBackward& op);

// 16-bit types, and heads up to kLargestTensorCoreHead.
inline constexpr int kLargestTensorCoreHead = 256;
void AttendWithMma(const Cuda& cuda, const Attention& op);
void DifferentiateWithMma(const Cuda& cuda, const AttentionBackward& op);

// The same, where all heads are aligned and neither side is empty.
void AttendOnHopper(const Cuda& cuda, const Attention& op);
void DifferentiateOnHopper(const Cuda& cuda, const AttentionBackward& op);

// Below this a scale is applied at once, because the other terms of a score would be divided by it.
inline constexpr float kLeastDeferredScale = 1e-6f;

// Whether scores are just a positive multiple of q . k, and none is dropped. The tensor-core kernels have an
// instance for that, with fewer registers in use. Windows and sinks need none.
inline bool IsPlain(const Attention& op) {
  return op.variant.only_scales() && op.variant.scale >= kLeastDeferredScale && !op.dropout;
}

}  // namespace jax_ops
