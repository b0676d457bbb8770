#include "common/handler.h"
#include "gemm/gelu_backward.h"

namespace jax_ops {

JAX_OPS_HANDLER(gelu_backward) {
  const auto [sums, cotangent] = call.operands<2>();
  const auto [d_sums, d_bias] = call.results<2>();
  Run(device, GeluBackward{sums, cotangent, d_sums, {d_bias, call.workspace}});
}

}  // namespace jax_ops
