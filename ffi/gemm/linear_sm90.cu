#include "gemm/launch_sm90.cuh"
#include "gemm/linear_backward.h"

namespace jax_ops {

void Run(const Cuda& cuda, const Linear& op) {
  RequireSupport(cuda, op);
  Require(!(op.pre_activation || op.gated) || op.activation != Activation::kNone, "there is no activation");
  Require(op.residual || !op.has_norm(), "a norm needs a residual");
  if (op.input.type == Type::kFloat8) return LaunchInFloat8(cuda, op);
  Require(!op.scale, "only float8 products are scaled");
  DispatchHalf(op.input, [&]<class T> { LaunchLinear<T, T>(cuda, op); });
}

void Run(const Cuda& cuda, const LinearBackward& op) {
  const Linear product{.input = op.cotangent,
                       .weight = op.weight,
                       .out = op.out,
                       .activation = op.gelu_input ? Activation::kGelu : Activation::kNone,
                       .residual = op.gelu_input ? op.gelu_input : op.addend};
  RequireSupport(cuda, product);
  const int64_t slabs = CeilDiv(op.out.size(0, -1), kSlabRows);
  Require(!op.gelu_input || op.d_bias.Strips(slabs) == slabs, "the workspace is too small");
  DispatchHalf(op.out, [&]<class T> {
    Tiling<Large<Product::kBackward>, T, T>(cuda, product).Launch(op.d_bias.strips());
  });
  if (op.gelu_input) op.d_bias.Finish(cuda, slabs);
}

}  // namespace jax_ops
