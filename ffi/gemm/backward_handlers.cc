#include "common/handler.h"
#include "gemm/gelu_backward.h"
#include "gemm/linear_backward.h"

namespace jax_ops {

JAX_OPS_HANDLER(gelu_backward) {
  const auto [sums, cotangent] = call.operands<2>();
  const auto [d_sums, d_bias] = call.results<2>();
  Run(device, GeluBackward{sums, cotangent, d_sums, {d_bias, call.workspace}});
}

// The CPU leaves these products to XLA.
#if JAX_OPS_CUDA
namespace {

void BackwardAdd(const Cuda& cuda, const Call& call) {
  const auto [cotangent, weight, addend] = call.operands<3>();
  Run(cuda, LinearBackward{.cotangent = cotangent, .weight = weight, .out = call.result(), .addend = addend});
}

void BackwardGelu(const Cuda& cuda, const Call& call) {
  const auto [cotangent, weight, sums] = call.operands<3>();
  const auto [d_sums, d_bias] = call.results<2>();
  Run(cuda, LinearBackward{.cotangent = cotangent,
                           .weight = weight,
                           .out = d_sums,
                           .gelu_input = sums,
                           .d_bias = {d_bias, call.workspace}});
}

[[maybe_unused]] const bool added = Register<Cuda, BackwardAdd>("linear_backward_add") &&
                                    Register<Cuda, BackwardGelu>("linear_backward_gelu");

}  // namespace
#endif

}  // namespace jax_ops
