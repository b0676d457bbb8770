// Activations, as exact as the type T that their result is rounded to.
#pragma once

#include "common/mma.cuh"
#include "gemm/linear.h"

namespace jax_ops {

// Unlike fmaxf, this keeps a NaN.
__device__ inline float Relu(float x) {
  asm("max.NaN.f32 %0, %0, 0f00000000;" : "+f"(x));
  return x;
}

template <class... Rest>
__device__ inline float Horner(float t, float highest, float next, Rest... rest) {
  if constexpr (sizeof...(rest) > 0) return Horner(t, fmaf(highest, t, next), rest...);
  return fmaf(highest, t, next);
}

// x * Phi(x), the erf form. Every instruction here is time that the tensor cores lose, so for 16-bit results
// it is relu(x) - |x| * Phi(-|x|), with a minimax polynomial for log2 Phi(-t) that falls for ever. Up to t
// = 5.5, where float32's 1 + erf runs out of digits, the relative error of Phi is 2.5e-4 for bfloat16
// and 3.3e-6 for float16: under a tenth of the type's spacing. Beyond that the error of the result is below
// 1e-9. For float8, which loses such small values anyway, it is 3.7e-3.
template <class T>
__device__ inline float Gelu(float x) {
  if constexpr (std::is_same_v<T, float>) return 0.5f * x * erfcf(-0.70710678f * x);
  const float t = fabsf(x);
  if constexpr (std::is_same_v<T, Float8>)
    return fmaf(-t, Exp2(Horner(t, -0.016417931f, -0.530355841f, -1.102506495f, -1.005298950f)), Relu(x));
  const float exponent = std::is_same_v<T, BFloat16>
                             ? Horner(t, -0.000233253444f, 0.00486985238f, -0.0445996951f, -0.469678854f,
                                      -1.14626358f, -1.00035816f)
                             : Horner(t, -1.83471072e-06f, 6.15961717e-05f, -0.000930507114f, 0.00850781613f,
                                      -0.0539599019f, -0.458464583f, -1.15125095f, -0.999995308f);
  return fmaf(-t, Exp2(exponent), Relu(x));
}

// Phi(x) + x phi(x) within 6.3e-5, for 16-bit results. For x > 0 it exceeds 1 by exp(-x^2 / 2) times a
// minimax polynomial, and it is symmetric about 0.5.
__device__ inline float RoughGeluSlope(float x) {
  const float ratio = Horner(fminf(fabsf(x), 8), 0.0027394212f, -0.0252790417f, 0.099659159f, -0.235430806f,
                             0.795509114f, -0.499937275f);
  return 0.5f + copysignf(fmaf(Exp2(-0.5f * kLog2E * x * x), ratio, 0.5f), x);
}

// 0.5 * (1 + tanh(y)) is the logistic function of 2y.
__device__ inline float GeluTanh(float x) {
  return __fdividef(x, 1 + Exp2(-2 * 0.79788456f * kLog2E * x * fmaf(0.044715f * x, x, 1)));
}

__device__ inline float Silu(float x) { return __fdividef(x, 1 + Exp2(-kLog2E * x)); }

// Calls body(function) with the activation as a functor, so that the choice is made outside of the loops.
template <class T, class Body>
__device__ inline void WithActivation(Activation activation, Body body) {
  if (activation == Activation::kGelu)
    body([](float x) { return Gelu<T>(x); });
  else if (activation == Activation::kGeluTanh)
    body([](float x) { return GeluTanh(x); });
  else if (activation == Activation::kRelu)
    body([](float x) { return Relu(x); });
  else if (activation == Activation::kSilu)
    body([](float x) { return Silu(x); });
}

}  // namespace jax_ops
