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

// x * Phi(x), the erf form. For 16-bit results it is relu(x) - |x| * Phi(-|x|), with a minimax polynomial for
// log2 Phi(-t). The relative error of Phi is 5e-5 as far as float16 reaches, and 6e-4 as far as bfloat16
// does: a sixth of the spacing of either type at most, in the far tail too, at half the instructions of erff.
template <class T>
__device__ inline float Gelu(float x) {
  if constexpr (std::is_same_v<T, float>) return 0.5f * x * erfcf(-0.70710678f * x);
  constexpr float kCoefficients[] = {3.57140344e-08f,  -2.16631202e-06f, 5.64164511e-05f,
                                     -0.000835994841f, 0.00794050004f,   -0.0523740798f,
                                     -0.460502297f,    -1.15027618f,     -1.00007427f};
  const float t = fminf(fabsf(x), 13.5f);
  float exponent = kCoefficients[0];
#pragma unroll
  for (int i = 1; i < 9; ++i) exponent = fmaf(exponent, t, kCoefficients[i]);
  return fmaf(-t, Exp2(exponent), Relu(x));
}

// 0.5 * (1 + tanh(y)) is the logistic function of 2y.
__device__ inline float GeluTanh(float x) {
  return __fdividef(x, 1 + Exp2(-2 * 0.79788456f * kLog2E * x * fmaf(0.044715f * x, x, 1)));
}

// Calls body(function) with the activation as a functor, so that the choice is made outside of the loops.
template <class T, class Body>
__device__ inline void WithActivation(Activation activation, Body body) {
  if (activation == Activation::kGelu)
    body([](float x) { return Gelu<T>(x); });
  else if (activation == Activation::kGeluTanh)
    body([](float x) { return GeluTanh(x); });
  else if (activation == Activation::kRelu)
    body([](float x) { return Relu(x); });
}

}  // namespace jax_ops
