#include "gemm/launch_sm90.cuh"

namespace jax_ops {

void LaunchInFloat8(const Cuda& cuda, const Linear& op) {
  Require(static_cast<bool>(op.out_scale) == (op.activation != Activation::kNone),
          "an activation gives float8");
  DispatchHalf(op.bias, [&]<class T> { LaunchLinear<Float8, T>(cuda, op); });
}

}  // namespace jax_ops
